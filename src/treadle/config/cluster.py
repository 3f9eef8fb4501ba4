"""Settings of a cluster."""

import math
from typing import Self

from pydantic import Field, model_validator

from treadle.errors import TreadleError
from treadle.types.settings import Settings


class ClusterConfig(Settings):
    """Runs the workers as Ray actors. Without this table, everything is in one process."""

    address: str | None = None
    """The Ray cluster to join, as `HOST:PORT` or `auto`. The default is the one that `RAY_ADDRESS` names, as inside a
    Ray job, or else a private one on this machine."""
    learners: int = Field(1, ge=1)
    """Ranks that share the model and each step's tokens. Each takes one GPU, if the cluster has any."""
    shard_size: int | None = Field(None, ge=1)
    """Ranks that share one copy of the model. The default is all of them. With a node's GPUs, weights are sharded
    within each node, and only gradients cross between nodes."""
    expert_parallel: int = Field(1, ge=1)
    """Split each layer's experts into this many groups, on different ranks. Tokens then travel, in place of weights."""
    samplers: int = Field(1, ge=1)
    """Replicas that sample. Each takes one GPU, or `vllm.tensor_parallel` of them."""
    environments: int = Field(1, ge=1)
    """Processes that play episodes and grade them."""
    share_gpus: bool = False
    """Put the samplers on the learners' GPUs, instead of GPUs of their own."""
    cpus: int = Field(1, ge=1)
    """The CPUs, and so the threads, of each worker."""
    bucket_mb: float = Field(256, gt=0)
    """Weights travel in pieces of this many MiB, or of one tensor if that is larger."""
    restarts: int = Field(3, ge=0)
    """How often a dead worker is replaced. The count starts again when the run gets further."""
    deadline: float = Field(1800, gt=0)
    """Seconds that a worker may take to start, or to answer one call, before it counts as dead."""

    @property
    def shards(self) -> int:
        return self.shard_size or self.learners

    def check_model(self, experts: int) -> None:
        """`experts` is 0 for a model that has none, or that transformers runs."""
        if self.expert_parallel > 1 and not experts:
            raise TreadleError(
                "cluster.expert_parallel needs a mixture of experts in Treadle's own decoder. Set it to 1."
            )
        if experts % self.expert_parallel:
            fitting = _dividing(math.gcd(experts, self.shards), self.expert_parallel)
            raise TreadleError(
                f"The model's {experts} experts cannot be split into {self.expert_parallel} equal groups. "
                f"Set cluster.expert_parallel to {fitting}."
            )

    @model_validator(mode="after")
    def _check_division(self) -> Self:
        for key, part, whole in (
            ("shard_size", self.shards, self.learners),
            ("expert_parallel", self.expert_parallel, self.shards),
        ):
            if whole % part:
                raise ValueError(
                    f"{key} is {part}, which does not divide {whole} ranks. {_dividing(whole, part)} would"
                )
        return self


def _dividing(whole: int, most: int) -> int:
    return next(part for part in range(most, 0, -1) if whole % part == 0)
