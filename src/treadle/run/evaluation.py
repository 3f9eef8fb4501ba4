"""Scores a policy on evaluation sets. Every item counts: one that fails scores 0, and is reported."""

import asyncio
import json
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean

from treadle.config.run import Config
from treadle.monitor.metrics import Metrics
from treadle.rollout.episode import Player
from treadle.rollout.peers import Peers
from treadle.run.intervals import interval
from treadle.run.sources import Source
from treadle.types import Sampler, SamplingParams, Task, Trajectory, derive_seed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """Each set's tasks, each with its episodes."""

    sets: dict[str, list[tuple[Task, list[Trajectory]]]]
    pass_reward: float
    earlier: dict[tuple[str, int], list[Trajectory]] = field(default_factory=dict)
    """By group and episode, the rows before the last, where an agent had several conversations."""

    def metrics(self) -> Metrics:
        return {f"eval/{name}/{key}": value for name in self.sets for key, value in self.summary(name).items()}

    def summary(self, name: str) -> Metrics:
        groups = [group for _, group in self.sets[name]]
        episodes = [episode for group in groups for episode in group]
        means = [(task, fmean(episode.reward or 0.0 for episode in group)) for task, group in self.sets[name]]
        summary = {
            "score": fmean(episode.reward or 0.0 for episode in episodes),
            **dict(zip(("score_low", "score_high"), interval(means), strict=True)),
            "episodes": len(episodes),
            "failures": sum(episode.unusable is not None for episode in episodes),
            "truncated": sum(episode.status == "truncated" for episode in episodes),
        }
        for counted in sorted({counted for episode in episodes for counted in episode.counts}):
            summary[f"count/{counted}"] = fmean(episode.counts.get(counted, 0) for episode in episodes)
        for part in sorted({part for episode in episodes for part in episode.rewards}):
            if scores := [score for episode in episodes if (score := episode.rewards.get(part)) is not None]:
                summary[f"part/{part}/mean"] = fmean(scores)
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
                | {key: getattr(episode, key) for key in ("completion", "status", "reason", "reward", "error")}
                | {key: value for key in ("rewards", "notes") if (value := getattr(episode, key))}
                | self._earlier_rows(episode),
                default=str,
            )
            + "\n"
            for name, results in self.sets.items()
            for task, group in results
            for episode in group
        )

    def _earlier_rows(self, last: Trajectory) -> dict[str, object]:
        rows = self.earlier.get((last.group, last.episode), ())
        return {"earlier": [{"prompt": row.prompt, "completion": row.completion} for row in rows]} if rows else {}


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, taken at random, include a pass."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


async def score_sets(config: Config, sets: Mapping[str, Source], sampler: Sampler) -> Evaluation:
    settings, rollout = config.eval, config.rollout
    default_temperature = rollout.temperature if settings.samples > 1 else 0.0
    params = SamplingParams(
        max_tokens=settings.max_tokens or rollout.max_tokens,
        temperature=default_temperature if settings.temperature is None else settings.temperature,
        top_k=settings.top_k,
        top_p=settings.top_p,
        stop=rollout.stop,
    )
    slots = asyncio.Semaphore(rollout.concurrency)
    earlier: dict[tuple[str, int], list[Trajectory]] = {}

    async def play_group(name: str, task: Task) -> list[Trajectory]:
        player = replace(Player.from_config(rollout, sets[name].environment, sampler), params=params)
        player = sets[name].player_for(task, player)
        peers, seed = Peers(settings.samples), derive_seed(config.seed, name, task.row)
        plays = (partial(player.play, task, f"{name}/{task.row}", at, seed) for at in range(settings.samples))
        episodes = await asyncio.gather(*(peers.play(*each, slots) for each in enumerate(plays)))
        earlier.update({(parts[0].group, parts[0].episode): parts[:-1] for parts in episodes if parts[1:]})
        return [parts[-1] for parts in episodes]

    results = {}
    for name, source in sets.items():
        groups = await asyncio.gather(*(play_group(name, task) for task in source.tasks))
        results[name] = list(zip(source.tasks, groups, strict=True))
        if errors := [episode.error for _, group in results[name] for episode in group if episode.unusable]:
            log.warning("%d episodes of %s were not graded. The first cause: %s", len(errors), name, errors[0])
    return Evaluation(results, settings.pass_reward, earlier)
