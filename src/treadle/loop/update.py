"""One step's learning: trajectories in, an update made, metrics out."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev

import numpy as np

from treadle.algorithms.algorithm import Algorithm
from treadle.metrics import Metrics
from treadle.queue.sqlite import SqliteQueue
from treadle.types import AdamStep, Learner, PassResult, Row, Trajectory

Scored = list[tuple[Trajectory, Row]]


def accumulate(
    learner: Learner, algorithm: Algorithm, queue: SqliteQueue, trajectories: list[Trajectory], version: int
) -> Metrics:
    """Gathers the step's gradient, and measures how far the learner's log-probs are from the sampler's."""
    pairs = list(zip(trajectories, algorithm.rows(trajectories), strict=True))
    queue.settle({t: (_mean_advantage(row), algorithm.left_out(t)) for t, row in pairs})
    training = [(t, row) for t, row in pairs if algorithm.has_gradient(row)]
    if scored := training:
        result = learner.forward_backward([row for _, row in training], algorithm.loss)
    else:
        scored = _probe(trajectories)
        result = learner.forward([row for _, row in scored])
    return {
        **{f"train/{name}": value for name, value in {"loss": 0.0, **result.metrics}.items()},
        "train/rows": len(training),
        "tokens/trained": sum(int(row.mask.sum()) for _, row in training),
        "tokens/computed": result.computed_tokens,
        **_agreement(scored, result, version),
        **_staleness(trajectories, version),
    }


def apply(learner: Learner, settings: AdamStep) -> Metrics:
    return {"train/grad_norm": learner.optim_step(settings), "train/lr": settings.lr}


def rollout_metrics(trajectories: Sequence[Trajectory]) -> Metrics:
    episodes = list({(t.group, t.episode): t for t in trajectories}.values())
    groups: dict[str, list[float]] = defaultdict(list)
    parts: dict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        if episode.reward is not None and not episode.unusable:
            groups[episode.group].append(episode.reward)
        for name, score in episode.rewards.items():
            parts[name] += [] if score is None else [score]
    rewards = [reward for group in groups.values() for reward in group] or [np.nan]
    sampled = sum(int((t.versions >= 0).sum()) for t in trajectories)
    return {
        "reward/mean": fmean(rewards),
        "reward/std": pstdev(rewards) if groups else np.nan,
        **{f"reward/part/{name}": fmean(scores) for name, scores in parts.items() if scores},
        "reward/flat_groups": fmean(len(set(group)) == 1 for group in groups.values()) if groups else np.nan,
        "episodes/length": sampled / len(episodes),
        "episodes/truncated": fmean(episode.status == "truncated" for episode in episodes),
        "episodes/failed": sum(episode.unusable == "failed" for episode in episodes),
        "episodes/ungraded": sum(episode.unusable == "ungraded" for episode in episodes),
        "tokens/sampled": sampled,
    }


def _mean_advantage(row: Row) -> float:
    return float(row.inputs["advantages"][row.mask].mean()) if row.mask.any() else 0.0


def _probe(trajectories: list[Trajectory]) -> Scored:
    """One group to score when no row trains, so that even such a step proves that sampler and learner agree."""
    group = next((t.group for t in trajectories if t.mask.any()), None)
    members = [t for t in trajectories if t.group == group]
    return [(t, Row(tokens=t.tokens, mask=t.mask, temperature=t.temperature, routes=t.routes)) for t in members]


def _agreement(scored: Scored, result: PassResult, version: int) -> Metrics:
    if not any(row.mask.any() for _, row in scored):
        return {"gap/mean_abs": np.nan}
    gaps = [abs(lp - t.logprobs)[row.mask] for (t, row), lp in zip(scored, result.logprobs, strict=True)]
    fresh = [
        gap for (t, _), gap in zip(scored, gaps, strict=True) if t.version_range == (version, version) and len(gap)
    ]
    entropy = [values[row.mask] for (_, row), values in zip(scored, result.entropy, strict=True)]
    return {
        "gap/mean_abs": float(np.concatenate(gaps).mean()),
        "gap/max_abs": float(np.concatenate(gaps).max()),
        **({"gap/on_policy": float(np.concatenate(fresh).mean())} if fresh else {}),
        "train/entropy": float(np.concatenate(entropy).mean()),
    }


def _staleness(trajectories: Sequence[Trajectory], version: int) -> Metrics:
    ages = [version - drawn_by[0] for t in trajectories if (drawn_by := t.version_range)] or [0]
    return {"staleness/mean": fmean(ages), "staleness/max": max(ages)}
