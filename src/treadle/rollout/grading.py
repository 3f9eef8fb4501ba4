"""The grading stage: `grade_group` takes a group's finished episodes and returns their graded trajectories.

Most rewards look at one answer. Those grade it as its episode ends, while others are still being sampled. If a
reward compares answers, each episode stays an `UngradedEpisode` until its whole group has ended.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from treadle.rewards import Grader
from treadle.rewards.reward import Attempt
from treadle.types import Grade, Trajectory


@dataclass(frozen=True)
class UngradedEpisode:
    """An episode that has ended, and whose answer still needs its grade."""

    grader: Grader
    attempt: Attempt
    with_grade: Callable[[Grade], list[Trajectory]]
    """Makes the episode's trajectories."""


FinishedEpisode: TypeAlias = list[Trajectory] | UngradedEpisode
"""It is its trajectories if it has been graded, has failed or needs no grader."""


async def grade_group(episodes: Sequence[FinishedEpisode]) -> list[list[Trajectory]]:
    """Each episode's trajectories, in the order given. The answers that share a grader are graded together."""
    by_grader: dict[Grader, dict[int, UngradedEpisode]] = {}
    results: dict[int, list[Trajectory]] = {}
    for index, episode in enumerate(episodes):
        if isinstance(episode, UngradedEpisode):
            by_grader.setdefault(episode.grader, {})[index] = episode
        else:
            results[index] = episode
    for grader, ungraded in by_grader.items():
        grades = await grader.grade_attempts([episode.attempt for episode in ungraded.values()])
        for (index, episode), grade in zip(ungraded.items(), grades, strict=True):
            results[index] = episode.with_grade(grade)
    return [results[index] for index in range(len(episodes))]


async def grade_early(episode: UngradedEpisode) -> FinishedEpisode:
    """Grades an episode now, unless one of its rewards must see the whole group."""
    if episode.grader.group_rewards:
        return episode
    (trajectories,) = await grade_group([episode])
    return trajectories


class GroupBarrier:
    """Brings a group's episodes to `grade_group`, for a caller that hands each one on as soon as it is graded.

    It is used on one event loop.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._finished: dict[int, FinishedEpisode] = {}
        self._all_finished = asyncio.Event()
        self._grading: asyncio.Task[list[list[Trajectory]]] | None = None

    async def graded(self, index: int, episode: FinishedEpisode) -> list[Trajectory]:
        """An episode's trajectories. Only an ungraded episode waits for the rest of its group."""
        self._finished[index] = episode
        if len(self._finished) == self._size:
            self._all_finished.set()
        if not isinstance(episode, UngradedEpisode):
            return episode
        await self._all_finished.wait()
        order = sorted(self._finished)
        if self._grading is None:
            self._grading = asyncio.create_task(grade_group([self._finished[each] for each in order]))
        group = await self._grading
        return group[order.index(index)]
