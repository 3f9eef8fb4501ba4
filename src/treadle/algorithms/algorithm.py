"""Turns scored trajectories into rows for a learner, and gives the loss to train them with."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from treadle.algorithms.advantages import ADVANTAGES
from treadle.algorithms.config import AlgorithmConfig
from treadle.algorithms.losses import LOSSES
from treadle.algorithms.reducers import REDUCERS
from treadle.plugins import choose
from treadle.types import Row, Scores, Trajectory


class Algorithm:
    def __init__(self, config: AlgorithmConfig | None = None, *, stale: bool = False) -> None:
        """With `stale`, rows may come from older weights, and the ratio is taken to the sampler's log-probs."""
        self._stale = stale
        self.config = config = config or AlgorithmConfig()
        self._advantage = choose("advantage", config.advantage, ADVANTAGES)
        self._loss = choose("loss", config.loss, LOSSES)
        self._reducer = choose("reducer", config.reducer, REDUCERS)

    def left_out(self, trajectory: Trajectory) -> str | None:
        """Why a trajectory is not trained on, if it is not."""
        cut_off = self.config.mask_truncated and trajectory.status == "truncated"
        return trajectory.unusable or ("cut_off" if cut_off else None)

    def rows(self, trajectories: Sequence[Trajectory]) -> list[Row]:
        """One row for each trajectory of an optimizer step. Groups go by their ids, in any order."""
        advantages = self._advantages(trajectories)
        masks = [t.mask & (self.left_out(t) is None) for t in trajectories]
        lengths: dict[tuple[str, int], int] = defaultdict(int)
        for trajectory, mask in zip(trajectories, masks, strict=True):
            if mask.any():
                lengths[trajectory.group, trajectory.episode] += int(mask.sum())
        weights = dict(zip(lengths, self._reducer(_tensor(lengths.values())).tolist(), strict=True))
        return [
            Row(
                tokens=t.tokens,
                mask=mask,
                temperature=t.temperature,
                routes=t.routes,
                inputs={
                    "advantages": np.where(mask, advantages.get((t.group, t.episode), 0.0), 0.0),
                    "sampler_logprobs": t.logprobs,
                    "weights": np.where(mask, weights.get((t.group, t.episode), 0.0), 0.0),
                },
            )
            for t, mask in zip(trajectories, masks, strict=True)
        ]

    def has_gradient(self, row: Row) -> bool:
        """False where the gradient is exactly zero, so that the row need not be computed at all."""
        return bool(row.inputs["advantages"].any())

    def loss(self, scores: Scores) -> tuple[Tensor, dict[str, Tensor]]:
        # With one update a step and no staleness, this very pass gives the old log-probs.
        old_logprobs = scores.inputs["sampler_logprobs"] if self._stale else scores.logprobs.detach()
        losses = self._loss(scores.logprobs, old_logprobs, scores.inputs["advantages"], self.config)
        return (losses * scores.inputs["weights"]).sum(), {}

    def _advantages(self, trajectories: Sequence[Trajectory]) -> dict[tuple[str, int], float]:
        groups: dict[str, dict[int, float]] = defaultdict(dict)
        for t in trajectories:
            if t.reward is not None and not t.unusable:
                groups[t.group][t.episode] = t.reward
        return {
            (group, episode): advantage
            for group, rewards in groups.items()
            for episode, advantage in zip(rewards, self._advantage(_tensor(rewards.values())).tolist(), strict=True)
        }


def _tensor(values: Iterable[float]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.float64)
