"""The learner of a run, which follows the run's memory plan."""

from collections.abc import Sequence

from treadle.errors import TreadleError
from treadle.learner.activations import PassLimits
from treadle.learner.config import LearnerConfig
from treadle.learner.local import LocalLearner
from treadle.learner.policy import Policy
from treadle.model.config import LoraConfig
from treadle.model.loading import Model
from treadle.types import DEFAULT_ADAPTER, PassResult, Row


class PlannedLearner(LocalLearner):
    """A local learner whose micro-batches are sized by the memory plan, and which reports how they went."""

    def __init__(
        self,
        model: Model,
        lora: LoraConfig,
        config: LearnerConfig,
        *,
        seed: int,
        value_head: bool,
        limits: PassLimits | None = None,
        in_place: bool = False,
    ) -> None:
        """`in_place` trains the loaded weights themselves, for a run in which nobody needs them as they were."""
        self._planned = limits
        self._in_place = in_place
        super().__init__(model, lora, config, seed=seed, value_head=value_head)

    def forward(self, rows: Sequence[Row], *, adapter: str | None = DEFAULT_ADAPTER) -> PassResult:
        if adapter is None and self._in_place:
            raise TreadleError("The loaded weights are being trained, so they cannot serve as a reference.")
        return super().forward(rows, adapter=adapter)

    def usage(self) -> dict[str, float]:
        """Metrics of the passes since the last call."""
        counts = self._counts
        scale = self._policy(DEFAULT_ADAPTER).loss_scale
        metrics = {
            "memory/recomputed": counts["recomputed"] / max(counts["trained"], 1),
            "memory/retries": counts["retries"],
        }
        counts.clear()
        return metrics | ({"train/loss_scale": scale.value} if scale else {})

    def _limits(self, policy: Policy | None, trains: bool) -> PassLimits:
        return self._planned or super()._limits(policy, trains)

    def _new_policy(self, lora: LoraConfig, seed: int, value_head: bool) -> Policy:
        if self._in_place:
            return Policy(self._base, lora, seed, value_head, self._chat.model, clone=lambda base: base)
        return super()._new_policy(lora, seed, value_head)
