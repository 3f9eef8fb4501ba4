"""The checks by which every step proves itself."""

import logging
from collections.abc import Sequence

import numpy as np

from treadle.errors import TreadleError
from treadle.monitor.findings import GAP_LIMITS
from treadle.monitor.metrics import Metrics
from treadle.types import Learner, Row, Sampler, SamplingParams, Trajectory

log = logging.getLogger(__name__)

PROBE_PROMPT, PROBE_ANSWER = 24, 4


def audit_ledger(ledger: dict[str, int], trained: int) -> Metrics:
    """`trained` is the trainer's own count, of the episodes that reached it. The ledger goes by the queue's records."""
    if ledger["trained"] != trained:
        raise TreadleError(f"The trainer has trained on {trained} episodes, which the queue's ledger denies: {ledger}")
    dropped = sum(count for key, count in ledger.items() if key.startswith("dropped/"))
    if ledger["started"] != ledger["trained"] + dropped + ledger["pending"]:
        raise TreadleError(f"The queue's ledger does not add up, so episodes were lost or counted twice: {ledger}")
    return {f"ledger/{key}": count for key, count in {**ledger, "dropped": dropped}.items()}


def any_stale(trajectories: Sequence[Trajectory], version: int) -> bool:
    return any(t.version_range and t.version_range[0] < version for t in trajectories)


async def probe_gap(sampler: Sampler, learner: Learner, trajectories: Sequence[Trajectory]) -> Metrics:
    """The gap on a few fresh tokens. Where no fresh row is scored, staleness would otherwise hide a fault."""
    source = next((t for t in trajectories if t.mask.any()), None)
    if source is None:
        return {}
    prompt = source.tokens[: min(PROBE_PROMPT, source.mask.argmax())].tolist()
    params = SamplingParams(max_tokens=PROBE_ANSWER, temperature=source.temperature, seed=0, stop_ids=())
    (sample,) = await sampler.sample(prompt, params)
    tokens = np.array(prompt + sample.tokens)
    row = Row(
        tokens=tokens, mask=np.arange(len(tokens)) >= len(prompt), temperature=source.temperature, routes=sample.routes
    )
    return {"gap/on_policy": float(abs(learner.forward([row]).logprobs[0][row.mask] - sample.logprobs).mean())}


def audit_step(metrics: Metrics, trajectories: Sequence[Trajectory], dtype: str) -> None:
    if (gap := metrics.get("gap/on_policy", 0)) > GAP_LIMITS[dtype]:
        log.warning(
            "Step %d: SAMPLER AND LEARNER DISAGREE. Their log-probs differ by %.2g on average under the same weights, "
            "where %s explains at most %g. The updates may be wrong.",
            *(metrics["step"], gap, dtype, GAP_LIMITS[dtype]),
        )
    if skipped := metrics.get("train/skipped_updates"):
        log.warning("Step %d: skipped %d updates, as their gradients were not finite.", metrics["step"], skipped)
    if errors := [t.error for t in trajectories if t.unusable and t.error]:
        log.warning(
            "Step %d: %d episodes were not graded. The first cause: %s", metrics["step"], len(errors), errors[0]
        )
