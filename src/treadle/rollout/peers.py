"""Holds back the grading of an episode, where a reward compares it with the others of its group."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace

from treadle.errors import TreadleError
from treadle.rewards import Grader
from treadle.rewards.grader import grade_attempts, group_rewards
from treadle.rewards.reward import Attempt
from treadle.types import Grade, Trajectory

_HELD: ContextVar[list[tuple[Grader, Attempt]] | None] = ContextVar("held", default=None)


async def grade_or_hold(grader: Grader, attempt: Attempt) -> Grade:
    """An answer that is held gets 0 for now. `Peers` adds its real grade when the group has ended."""
    held = _HELD.get()
    if held is not None and group_rewards(grader):
        held.append((grader, attempt))
        return Grade(0.0)
    return (await grade_attempts(grader, [attempt]))[0]


async def play_alone(play: Callable[[], Awaitable[list[Trajectory]]]) -> list[Trajectory]:
    """Plays an episode that cannot wait for its group, and refuses a reward that needs it to."""
    held: list[tuple[Grader, Attempt]] = []
    _HELD.set(held)
    parts = await play()
    if held:
        raise TreadleError(
            f"The reward {group_rewards(held[0][0])[0]!r} grades a whole group at once. Collect with "
            'yields="groups", or whole episodes with a batch_size and total that are multiples of group_size.'
        )
    return parts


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
