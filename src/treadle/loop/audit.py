"""The checks by which every step proves itself."""

import logging
from collections.abc import Sequence

from treadle.errors import TreadleError
from treadle.metrics import Metrics
from treadle.types import Trajectory

log = logging.getLogger(__name__)

# Well above rounding, and well below what one missed update or a wrong temperature causes.
GAP_LIMITS = {"float32": 1e-3, "bfloat16": 0.05}


def audit_ledger(ledger: dict[str, int]) -> Metrics:
    dropped = sum(count for key, count in ledger.items() if key.startswith("dropped/"))
    if ledger["started"] != ledger["trained"] + dropped + ledger["pending"]:
        raise TreadleError(f"The queue's ledger does not add up, so episodes were lost or counted twice: {ledger}")
    return {f"ledger/{key}": count for key, count in {**ledger, "dropped": dropped}.items()}


def audit_step(metrics: Metrics, trajectories: Sequence[Trajectory], dtype: str) -> None:
    if (gap := metrics["gap/mean_abs"]) > GAP_LIMITS[dtype]:
        log.warning(
            "Step %d: SAMPLER AND LEARNER DISAGREE. Their log-probs differ by %.2g on average under the same weights, "
            "where %s explains at most %g. The updates may be wrong.",
            *(metrics["step"], gap, dtype, GAP_LIMITS[dtype]),
        )
    if errors := [t.error for t in trajectories if t.unusable and t.error]:
        log.warning(
            "Step %d: %d episodes were not graded. The first cause: %s", metrics["step"], len(errors), errors[0]
        )
