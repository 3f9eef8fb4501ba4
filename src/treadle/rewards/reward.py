"""What every reward is given, and what it must offer."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from treadle.chat.response_format import ANY_FORMAT, ResponseFormat
from treadle.errors import TreadleError, suggest
from treadle.rewards.config import PART_KEYS
from treadle.types import Task


class Ungraded(Exception):
    """Why an answer has no score. That is not the same as a wrong answer."""


@dataclass(frozen=True)
class Attempt:
    """One answer to one task."""

    completion: str
    task: Task
    finished: bool
    tokens: Sequence[int]
    format: ResponseFormat = ANY_FORMAT

    @property
    def reply(self) -> str:
        """The completion without its reasoning."""
        return self.format.without_reasoning(self.completion)

    @property
    def gold(self) -> str:
        if not self.task.answer.strip():
            raise Ungraded("the row has no answer")
        return self.task.answer


class Reward(ABC):
    def __init__(self, timeout: float = 5.0) -> None:
        self.timeout = timeout

    @abstractmethod
    async def score(self, attempt: Attempt) -> float:
        """Always runs on the grader's own loop. Raises Ungraded, or TimeoutError after `timeout` seconds of work."""

    def check(self, tasks: Sequence[Task]) -> None:
        """Raises TreadleError if the data does not suit this reward."""
        if tasks and not any(task.answer.strip() for task in tasks):
            raise TreadleError(
                f"{place(tasks[0])} has no answer to compare with, nor has any other row. "
                "Add an `answer` column, or choose a reward that needs none."
            )

    def close(self) -> None:  # noqa: B027 (most rewards hold nothing)
        """Ends the threads and processes that scoring started."""


def place(task: Task) -> str:
    return task.where or f"row {task.row}"


def refuse_unknown_options(given: Iterable[str], known: Collection[str]) -> None:
    for option in given:
        if option not in known:
            raise TreadleError(f"Unknown option {option!r}. {suggest(option, {*known, *PART_KEYS})}")
