"""A data set that a tenant has registered: its tasks, and the reward that grades answers to them."""

import logging
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from treadle.chat_api.prompts import Messages
from treadle.chat_api.refusals import NotFound, Refusal
from treadle.chat_api.shapes import StrictShape
from treadle.data import load_tasks
from treadle.errors import TreadleError, suggest
from treadle.rewards import Grader
from treadle.types import Task, derive_seed

log = logging.getLogger(__name__)

MAX_ROWS = 100_000

GradedText = Annotated[str, Field(max_length=2**18)]


class UploadedRow(StrictShape):
    prompt: Annotated[str, Field(min_length=1)] | Messages
    answer: GradedText = ""


class RewardOptions(StrictShape):
    """The reward options that a client may set. A run's own table can also name code, or lift the time limit."""

    pattern: str | None = Field(None, max_length=4096)
    strict: bool | None = None


class NewDataset(StrictShape):
    name: str | None = None
    """One that the server's config offers."""
    rows: list[UploadedRow] | None = None
    start: int | None = None
    stop: int | None = None
    """The slice to keep, as in Python."""
    reward: Literal["math", "exact", "f1", "regex", "choice"]
    reward_options: RewardOptions = RewardOptions()

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.name is None) == (self.rows is None):
            raise ValueError("give exactly one of name and rows")
        return self


class GradedTasks:
    def __init__(self, wanted: NewDataset, offered: Mapping[str, str]) -> None:
        """Loads the tasks and starts their grader. That reads files, so it belongs on a thread."""
        if wanted.name is None:
            tasks = [Task(row.prompt, row.answer, row=index) for index, row in enumerate(wanted.rows or [])]
        else:
            tasks = _load(wanted.name, offered)
        self.tasks = tasks[wanted.start : wanted.stop]
        if not 1 <= len(self.tasks) <= MAX_ROWS:
            raise Refusal(
                f"A data set holds 1 to {MAX_ROWS} rows, and start and stop keep {len(self.tasks)} of {len(tasks)}."
            )
        self.grader = Grader({wanted.reward: wanted.reward_options.model_dump(exclude_none=True)})
        # The grader's thread and process end once neither a session nor a running request holds this object.
        weakref.finalize(self, self.grader.close)
        self.grader.check(self.tasks)

    def task(self, index: int) -> Task:
        if index >= len(self.tasks):
            raise Refusal(f"There is no index {index} in a data set of {len(self.tasks)} rows.")
        return self.tasks[index]

    def batch(self, step: int, size: int, seed: int | None) -> list[int]:
        """The row indices of a step. Every row comes once in an epoch: in order, or shuffled if there is a seed."""
        count = len(self.tasks)
        if size > count:
            raise Refusal(f"A batch of {size} is larger than the data set, which has {count} rows.")
        epoch, start = divmod(step * size, count)
        passes = [
            np.arange(count) if seed is None else np.random.default_rng(derive_seed(seed, each)).permutation(count)
            for each in (epoch, epoch + 1)
        ]
        return np.concatenate(passes)[start : start + size].tolist()


def _load(name: str, offered: Mapping[str, str]) -> list[Task]:
    """The tasks of a data set that the server offers. No message to a client says where it is kept."""
    if name not in offered:
        hint = suggest(name, offered) if offered else "It offers none, so upload rows."
        raise NotFound(f"This server offers no data set {name!r}. {hint}")
    try:
        return [replace(task, where="") for task in load_tasks(offered[name])]
    except TreadleError as error:
        log.error("The data set %r cannot be read: %s", name, error)
        raise Refusal(f"The server cannot read its data set {name!r}. Its log says why.") from error
