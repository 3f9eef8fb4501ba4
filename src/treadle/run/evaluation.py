"""Scores a policy on evaluation sets. Every item counts: one that fails scores 0, and is reported."""

import asyncio
import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from treadle.config.run import Config
from treadle.monitor.metrics import Metrics
from treadle.rollout.environment import EnvironmentFactory
from treadle.rollout.episode import Driver, Player
from treadle.types import Sampler, SamplingParams, Task, Trajectory, derive_seed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """Each set's tasks, each with its episodes."""

    sets: dict[str, list[tuple[Task, list[Trajectory]]]]
    pass_reward: float

    def metrics(self) -> Metrics:
        return {f"eval/{name}/{key}": value for name in self.sets for key, value in self.summary(name).items()}

    def summary(self, name: str) -> Metrics:
        groups = [group for _, group in self.sets[name]]
        episodes = [episode for group in groups for episode in group]
        summary = {
            "score": fmean(episode.reward or 0.0 for episode in episodes),
            "episodes": len(episodes),
            "failures": sum(episode.unusable is not None for episode in episodes),
            "truncated": sum(episode.status == "truncated" for episode in episodes),
        }
        for counted in sorted({counted for episode in episodes for counted in episode.counts}):
            summary[f"count/{counted}"] = fmean(episode.counts.get(counted, 0) for episode in episodes)
        samples = len(groups[0])
        passes = [sum(e.reward is not None and e.reward >= self.pass_reward for e in group) for group in groups]
        if samples > 1:
            for k in sorted({*(2**power for power in range(samples.bit_length())), samples}):
                summary[f"pass@{k}"] = fmean(pass_at_k(samples, passed, k) for passed in passes)
        return summary

    def json_lines(self) -> str:
        return "".join(
            json.dumps(
                {"set": name, "row": task.row, "prompt": episode.prompt, "answer": task.answer}
                | {key: getattr(episode, key) for key in ("completion", "status", "reason", "reward", "error")},
                default=str,
            )
            + "\n"
            for name, results in self.sets.items()
            for task, group in results
            for episode in group
        )


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, taken at random, include a pass."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


async def evaluate(
    config: Config, sets: Mapping[str, Sequence[Task]], environment: EnvironmentFactory | Driver, sampler: Sampler
) -> Evaluation:
    settings, rollout = config.eval, config.rollout
    default_temperature = rollout.temperature if settings.samples > 1 else 0.0
    params = SamplingParams(
        max_tokens=settings.max_tokens or rollout.max_tokens,
        temperature=default_temperature if settings.temperature is None else settings.temperature,
        top_k=settings.top_k,
        top_p=settings.top_p,
        stop=rollout.stop,
    )
    player = replace(Player.from_config(rollout, environment, sampler), params=params)
    slots = asyncio.Semaphore(rollout.concurrency)

    async def play(name: str, task: Task, episode: int) -> Trajectory:
        async with slots:
            parts = await player.play(task, f"{name}/{task.row}", episode, derive_seed(config.seed, name, task.row))
        return parts[-1]

    results = {}
    for name, tasks in sets.items():
        groups = [asyncio.gather(*(play(name, task, i) for i in range(settings.samples))) for task in tasks]
        results[name] = list(zip(tasks, await asyncio.gather(*groups), strict=True))
        if errors := [episode.error for _, group in results[name] for episode in group if episode.unusable]:
            log.warning("%d episodes of %s were not graded. The first cause: %s", len(errors), name, errors[0])
    return Evaluation(results, settings.pass_reward)
