"""The reward that reasoning-gym itself gives."""

import importlib.util
from collections.abc import Sequence

from pydantic import validate_call

from treadle.errors import TreadleError, missing_extra
from treadle.rewards.answers import marked_answer
from treadle.rewards.reward import Attempt, Reward, place
from treadle.rewards.worker import Worker
from treadle.types import Task


class Gym(Reward):
    """Scores the last `<answer>` tag, or else a marked answer, or else the whole reply."""

    @validate_call
    def __init__(self, timeout: float = 10.0) -> None:
        super().__init__(timeout)
        if importlib.util.find_spec("reasoning_gym") is None:
            raise missing_extra("It", "gym")
        self._worker = Worker("gym", timeout)

    async def score(self, attempt: Attempt) -> float:
        inside, closed, _ = attempt.reply.rpartition("</answer>")
        given = inside.rpartition("<answer>")[2] if closed else marked_answer(attempt.reply, finished=attempt.finished)
        if not given and attempt.finished:
            given = attempt.reply
        if not given or not given.strip():
            return 0.0
        return await self._worker.score(attempt.task.columns["gym"], given.strip())

    def check(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if "gym" not in task.columns:
                raise TreadleError(f"{place(task)} is not from reasoning-gym. Use a source such as gym:leg_counting.")

    def close(self) -> None:
        self._worker.stop()
