"""The checks by which every step proves itself."""

import logging
from collections.abc import Sequence

from treadle.errors import ProofFailed
from treadle.monitor.findings import GAP_LIMITS
from treadle.monitor.metrics import Metrics
from treadle.types import Trajectory

log = logging.getLogger(__name__)


def audit_ledger(ledger: dict[str, int], trained: int) -> Metrics:
    """Checks the queue's ledger against itself, and against `trained`, which is the trainer's own count of episodes."""
    if ledger["trained"] != trained:
        raise ProofFailed(f"The trainer has trained on {trained} episodes, which the queue's ledger denies: {ledger}")
    dropped = sum(count for key, count in ledger.items() if key.startswith("dropped/"))
    if ledger["started"] != ledger["trained"] + dropped + ledger["pending"]:
        raise ProofFailed(f"The queue's ledger does not add up, so episodes were lost or counted twice: {ledger}")
    return {f"ledger/{key}": count for key, count in {**ledger, "dropped": dropped}.items()}


def audit_step(metrics: Metrics, trajectories: Sequence[Trajectory], dtype: str) -> None:
    gap = metrics.get("gap/on_policy", 0)
    if gap > GAP_LIMITS[dtype]:
        log.warning(
            "Step %d: the sampler's and the learner's log-probs differ by %.2g on average, where %s usually gives less "
            "than %g. Rounding can still explain that, and the run stops if it no longer can.",
            metrics["step"],
            gap,
            dtype,
            GAP_LIMITS[dtype],
        )
    if skipped := metrics.get("train/skipped_updates"):
        log.warning("Step %d: skipped %d updates, as their gradients were not finite.", metrics["step"], skipped)
    if errors := [t.error for t in trajectories if t.unusable and t.error]:
        log.warning(
            "Step %d: %d episodes were not graded. The first cause: %s", metrics["step"], len(errors), errors[0]
        )
