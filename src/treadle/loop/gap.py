"""The proof that sampler and learner give the same log-probs, which a step must pass before it changes a weight."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from treadle.config.run import Config
from treadle.errors import ProofFailed
from treadle.monitor.metrics import Metrics
from treadle.protocols import Learner, Sampler
from treadle.types import Row, SamplingParams, Trajectory

SAME_KERNELS = {"float32": 0.005, "float16": 0.05, "bfloat16": 0.15}
"""The mean gap that stops a run, by the coarser dtype. It is several times what rounding gives."""
OTHER_KERNELS = {"float32": 0.02, "float16": 0.1, "bfloat16": 0.3}
"""The same where products may round in another way, or rounding may choose other experts."""
LOOSEST = max(OTHER_KERNELS.values())
TOKEN_CAP = 10
"""One token counts for at most this many times the limit, so that a few outliers decide nothing."""
SPARE_TOKENS = 32
"""The sum may exceed the limit's by this many tokens' worth, since the mean of a few tokens is noisy."""
PROBE_PROMPT, PROBE_ANSWER, LONG_PROBE_ANSWER = 24, 4, 64


def gap_limit(config: Config, dtype: str, *, on_card: bool, has_experts: bool) -> float:
    """The largest mean gap for tokens that the run's own sampler drew, under one version of the weights."""
    may_be_tf32 = dtype == "float32" and (on_card or config.server is not None)
    limits = OTHER_KERNELS if config.vllm.enabled or has_experts or may_be_tf32 else SAME_KERNELS
    return limits[dtype]


def scaled_gaps(learned: np.ndarray, sampled: Sequence[float] | np.ndarray, temperature: float) -> np.ndarray:
    """Each token's gap, without the magnifying effect of a low temperature. At 0, log-probs are those of 1."""
    return abs(learned - np.asarray(sampled)) * min(temperature or 1.0, 1.0)


def prove_gap(gaps: np.ndarray, limit: float) -> None:
    """Raises if the gaps are more than rounding explains. Any that are not finite are left for the update to refuse."""
    if np.minimum(gaps, TOKEN_CAP * limit).sum() > limit * (len(gaps) + SPARE_TOKENS):
        raise ProofFailed(
            f"The sampler and the learner disagree. Under the same weights, their log-probs of {len(gaps)} tokens "
            f"differ by {gaps.mean():.2g} on average, and rounding explains at most {limit:g}. No update was made "
            "from them. Check that the sampler has the run's model, precision and temperature."
        )


def prove_rows(learned: Mapping[Trajectory, np.ndarray], version: int, limit: float) -> None:
    """Proves the gap on the rows that `version` drew. `learned` has the learner's log-probs under that version."""
    fresh = [t for t in learned if t.version_range == (version, version)]
    gaps = [scaled_gaps(learned[t][t.mask], t.logprobs[t.mask], t.temperature) for t in fresh]
    if not gaps or np.concatenate(gaps).mean() <= limit:
        return
    # A group's answers often agree, and a token that they share is one piece of evidence.
    distinct = {
        (t.group, position, t.tokens[position]): gap
        for t, own in zip(fresh, gaps, strict=True)
        for position, gap in zip(np.flatnonzero(t.mask), own, strict=True)
    }
    prove_gap(np.array([*distinct.values()]), limit)


@dataclass(frozen=True)
class GapProbe:
    """Draws a few fresh tokens. Where no fresh row is scored, staleness would otherwise hide a fault."""

    sampler: Sampler
    learner: Learner
    limit: float

    async def measure(self, trajectories: Sequence[Trajectory]) -> Metrics:
        source = next((t for t in trajectories if t.mask.any()), None)
        if source is None:
            return {}
        learned, sampled = await self._draw(source, PROBE_ANSWER)
        if scaled_gaps(learned, sampled, source.temperature).mean() > self.limit:
            learned, sampled = await self._draw(source, LONG_PROBE_ANSWER)
            prove_gap(scaled_gaps(learned, sampled, source.temperature), self.limit)
        return {"gap/on_policy": float(abs(learned - sampled).mean())}

    async def _draw(self, source: Trajectory, count: int) -> tuple[np.ndarray, np.ndarray]:
        prompt = source.tokens[: min(PROBE_PROMPT, source.mask.argmax())].tolist()
        params = SamplingParams(max_tokens=count, temperature=source.temperature, seed=0, stop_ids=())
        (sample,) = await self.sampler.sample(prompt, params)
        tokens = np.array(prompt + sample.tokens)
        mask = np.arange(len(tokens)) >= len(prompt)
        row = Row(tokens=tokens, mask=mask, temperature=source.temperature, routes=sample.routes)
        return self.learner.forward([row]).logprobs[0][mask], np.array(sample.logprobs)
