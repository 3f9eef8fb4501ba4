"""Settings of the queue."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from treadle.types.settings import Role, Settings


class QueueConfig(Settings):
    """Who produces the trajectories, and how they travel."""

    source: Annotated[Literal["local", "dispatch", "outside"], Role.FIXED, Role.RL_ONLY] = "local"
    """`local`: the trainer samples. `dispatch`: it orders episodes from `treadle dispatch`. `outside`: it takes
    whatever other producers send."""
    backend: Annotated[Literal["sqlite", "transfer_queue"], Role.MAY_CHANGE, Role.RL_ONLY] = "sqlite"
    """How trajectories reach the run folder. TransferQueue needs the `cluster` extra."""
    address: Annotated[str | None, Role.MAY_CHANGE] = None
    """The Ray cluster of a TransferQueue. Without one, the trainer starts its own on this machine."""
    run_id: Annotated[str | None, Role.MAY_CHANGE] = Field(None, min_length=1)
    """The `run_id` of this run's records in TransferQueue. The default is the name of the run folder."""
    deadline: Annotated[float, Role.MAY_CHANGE, Role.RL_ONLY] = Field(1800, gt=0)
    """Seconds. A group is trained without the episodes that are missing this long after its first one. A run that
    receives nothing for this long stops."""
    capacity: Annotated[int, Role.MAY_CHANGE, Role.RL_ONLY] = Field(256, ge=1)
    """Outside producers wait while this many whole groups are unconsumed."""
    keep_steps: Annotated[int | None, Role.MAY_CHANGE] = Field(None, ge=0)
    """Delete the tokens of trajectories from more than this many steps before the latest checkpoint."""

    @model_validator(mode="after")
    def _check_backend(self) -> Self:
        if self.backend != "transfer_queue" and (self.address or self.run_id):
            raise ValueError('address and run_id need backend = "transfer_queue"')
        return self
