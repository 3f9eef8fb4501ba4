"""Commands that read files and need no model. Each prints JSON lines."""

import asyncio
import json
import logging
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from treadle.errors import TreadleError

if TYPE_CHECKING:
    from treadle.data import Row
    from treadle.rewards import Grader
    from treadle.types import Grade, Task

log = logging.getLogger(__name__)

GRADED_AT_ONCE = 64


def data(file: str, /, *, prompt_column: str | None = None, answer_column: str | None = None) -> None:
    """Print each row of a data set as the trainer will see it.

    Parameters
    ----------
    file
        A file, a folder, `file.py:function` or `hf:owner/name[:config]:split`, with an optional `@[a:b]` slice.
    prompt_column
        The column that holds the prompt, when it is not a usual one.
    answer_column
        The column that holds the answer, when it is not a usual one.
    """
    from treadle.data import load_tasks

    tasks = load_tasks(file, prompt_column=prompt_column, answer_column=answer_column)
    print_lines({"prompt": t.prompt, "answer": t.answer} | ({"tools": t.tools} if t.tools else {}) for t in tasks)


def score(file: str, /, *, reward: str) -> None:
    """Grade rows that hold `completion` and `answer`, and print each with its `reward`.

    Parameters
    ----------
    file
        JSON lines or any other data file. `-` reads standard input.
    reward
        A reward's name, `file.py:function`, or a TOML table such as `{ math = { strict = true } }`.
    """
    from treadle.cli.overrides import toml_or_text
    from treadle.data import read_rows
    from treadle.rewards import Grader

    with Grader(toml_or_text(reward) if reward.startswith("{") else reward) as grader:
        rows = read_rows(file)
        attempts = [_attempt(row) for row in rows]
        grader.check([task for _, task in attempts])
        grades = asyncio.run(_grade_all(grader, attempts))
    print_lines(
        {**row.values, "reward": grade.reward}
        | ({"rewards": grade.parts} if len(grade.parts) > 1 else {})
        | ({"error": grade.error} if grade.error else {})
        for row, grade in zip(rows, grades, strict=True)
    )
    if ungraded := sum(grade.reward is None for grade in grades):
        log.warning("%d of %d rows could not be graded. Their `error` says why.", ungraded, len(rows))


def rollouts(run: str, /, *, step: int | None = None) -> None:
    """Print a run's trajectories.

    Parameters
    ----------
    run
        A run folder. The run may still be training.
    step
        Print only what this step consumed.
    """
    from contextlib import closing

    from treadle.loop.folder import RunFolder
    from treadle.queue.records import read_records
    from treadle.queue.sqlite import SqliteQueue

    folder = RunFolder(run)
    folder.record()
    if folder.queue_path.exists():
        with closing(SqliteQueue(folder.queue_path)) as queue:
            print_lines(record.to_json() for record in read_records(queue, step))


def print_lines(rows: Iterable[Mapping[str, Any]]) -> None:
    for row in rows:
        print(json.dumps(row, default=str))


def _attempt(row: "Row") -> "tuple[str, Task]":
    from treadle.data import answer_text
    from treadle.types import Task

    columns = dict(row.values)
    spelled = {name.strip().lower(): name for name in columns}
    completion, answer, prompt = (
        columns.pop(spelled.get(key, key), None) for key in ("completion", "answer", "prompt")
    )
    if not isinstance(completion, str | int | float):
        raise TreadleError(f"{row.where}: `completion` must be text. The row has {', '.join(row.values)}.")
    return answer_text(completion), Task(prompt or "", answer_text(answer), columns, row=row.index, where=row.where)


async def _grade_all(grader: "Grader", attempts: "list[tuple[str, Task]]") -> "list[Grade]":
    grades: list[Grade] = []
    for start in range(0, len(attempts), GRADED_AT_ONCE):
        grades += await asyncio.gather(*(grader.grade(*each) for each in attempts[start : start + GRADED_AT_ONCE]))
    return grades
