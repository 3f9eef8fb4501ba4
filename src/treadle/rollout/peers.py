"""Holds back the grading of an episode, where a reward compares it with the others of its group."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace

from treadle.rewards import Grader
from treadle.rewards.grader import grade_attempts, group_rewards
from treadle.rewards.reward import Attempt
from treadle.types import Grade, Trajectory

log = logging.getLogger(__name__)

_HELD: ContextVar[list[tuple[Grader, Attempt]] | None] = ContextVar("held", default=None)


async def grade_or_hold(grader: Grader, attempt: Attempt) -> Grade:
    """An answer that is held gets 0 for now. `Peers` adds its real grade when the group has ended."""
    if names := group_rewards(grader):
        if (held := _HELD.get()) is not None:
            held.append((grader, attempt))
            return Grade(0.0)
        _warn_alone(names[0])
    return (await grade_attempts(grader, [attempt]))[0]


class Peers:
    """The episodes of one group, played on one event loop. One that waits for the others takes up no slot."""

    def __init__(self, size: int) -> None:
        self._playing, self._held = size, dict[int, tuple[Grader, Attempt]]()
        self._ended = asyncio.Event()
        self._grading: asyncio.Task[list[Grade]] | None = None

    async def play(
        self, episode: int, play: Callable[[], Awaitable[list[Trajectory]]], slots: asyncio.Semaphore | None = None
    ) -> list[Trajectory]:
        held: list[tuple[Grader, Attempt]] = []
        _HELD.set(held)
        async with slots or contextlib.nullcontext():
            parts = await play()
        if held and parts[0].reward is not None:
            self._held[episode] = held[-1]
        self._playing -= 1
        if not self._playing:
            self._ended.set()
        if episode not in self._held:
            return parts
        await self._ended.wait()
        order = sorted(self._held)
        if self._grading is None:
            self._grading = asyncio.create_task(grade_attempts(held[-1][0], [self._held[each][1] for each in order]))
        grade = (await self._grading)[order.index(episode)]
        return [with_grade(part, grade) for part in parts]


def with_grade(t: Trajectory, grade: Grade) -> Trajectory:
    """Adds it to the episode's reward, and to that of its last turn if turns have rewards."""

    def added(reward: float | None) -> float | None:
        return None if grade.reward is None else (reward or 0.0) + grade.reward

    last = [replace(turn, reward=added(turn.reward)) if turn.reward is not None else turn for turn in t.turns[-1:]]
    return replace(
        t,
        reward=added(t.reward),
        turns=(*t.turns[:-1], *last),
        rewards=t.rewards | grade.parts,
        notes=t.notes | grade.notes,
        counts=t.counts | grade.counts,
        error=grade.error or t.error,
    )


@functools.cache
def _warn_alone(name: str) -> None:
    log.warning('The reward %r is given one answer at a time. To compare answers, collect with yields="groups".', name)
