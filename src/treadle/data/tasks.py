"""Turns rows into tasks."""

import json
import logging
import math
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from treadle.chat import as_messages
from treadle.data import columns
from treadle.data.columns import ANSWER_NAMES, PROMPT_NAMES, USUAL_NAMES, Cell, find, fold
from treadle.data.images import find_images, with_images
from treadle.data.prompts import read_prompt, read_replies, read_tools, with_suffix, with_system
from treadle.data.rows import DataRow, WrittenFloat, plain
from treadle.data.sources import read_rows_expecting, source_folder
from treadle.errors import TreadleError
from treadle.types import Message, Task

log = logging.getLogger(__name__)

REPLY_NAMES = ("completion", "response", *ANSWER_NAMES)


def load_tasks(
    source: str,
    *,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    system_prompt: str | None = None,
    prompt_suffix: str = "",
    supervised: bool = False,
) -> list[Task]:
    """One task for each row of `source`. The keywords are the fields of `DataConfig`.

    With `supervised`, a chat keeps its last reply, and `answer` is a reply still to be added to it.
    """
    chosen = {fold(part) for name in (prompt_column, answer_column) if name for part in (name, name.partition(".")[0])}
    rows = read_rows_expecting(source, USUAL_NAMES | chosen)
    shapes = columns.one_of_each_shape(rows)
    if prompt_column is None:
        prompt_names = _recognise_prompt(shapes, [name for name in PROMPT_NAMES if name not in chosen], source)
    else:
        prompt_names = columns.require(rows, prompt_column, "data.prompt_column")
    if answer_column is None:
        usual = REPLY_NAMES if supervised else ANSWER_NAMES
        answer_names, rivals = columns.recognise(shapes, [name for name in usual if name not in chosen])
        if supervised and rivals:
            message = "%s: the reply is read from %r, not %r. Set data.answer_column to choose."
            log.warning(message, source, answer_names[0], rivals[0])
    else:
        answer_names = columns.require(rows, answer_column, "data.answer_column")
    input_names = [] if prompt_column else [name for name in ("input", "context") if name not in chosen]

    tasks, unused_replies, folder = [], 0, source_folder(source)
    for row in rows:
        task = _task(row, prompt_names, answer_names, input_names, folder)
        prompt, answer = task.prompt, task.answer
        if supervised:
            prompt, answer = _with_replies(task, read_replies(_first(row, answer_names), row.where))
        elif isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
            *prompt, reply = prompt
            if answer_names:
                unused_replies += 1
            else:
                answer = _reply_text(reply)
        if prompt_suffix:
            prompt = with_suffix(prompt, prompt_suffix)
        if system_prompt:
            prompt = with_system(prompt, system_prompt)
        tasks.append(replace(task, prompt=prompt, answer=answer) if supervised or prompt is not task.prompt else task)
    if unused_replies:
        log.warning(
            "%s: %d chat(s) end with an assistant message. It is left out, and the answer is read from %r.",
            source,
            unused_replies,
            answer_names[0],
        )
    return tasks


def answer_text(value: Any) -> str:
    """A row's answer as text. Numbers keep their spelling; those stored in binary get the shortest one."""
    if isinstance(value, str):
        return value
    if isinstance(value, WrittenFloat):
        return value.text
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays.
        value = value.tolist()
    if value is None or (isinstance(value, float) and math.isnan(value)):  # NaN is how pandas says "absent".
        return ""
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f").removesuffix(".0")
    if isinstance(value, (bool, list, tuple, dict)):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _recognise_prompt(rows: list[DataRow], usual: list[str], source: str) -> list[str]:
    names, passed_over = columns.recognise(rows, usual)
    if not names:
        raise TreadleError(
            f"{rows[0].where}: found no prompt among the columns {list(rows[0].values)!s:.200}. Name one with "
            f"data.prompt_column, or call it one of: {', '.join(PROMPT_NAMES)}."
        )
    rivals = [name for name in passed_over if name != "input" or "instruction" not in names]
    if rivals:
        log.warning(
            "%s: the prompt is read from %r, not %r. Set data.prompt_column to choose.", source, names[0], rivals[0]
        )
    return names


def _task(
    row: DataRow, prompt_names: list[str], answer_names: list[str], input_names: list[str], folder: Path | None
) -> Task:
    prompt, answer, tools = _first(row, prompt_names), _first(row, answer_names), find(row, "tools")
    if prompt is None:
        raise TreadleError(f"{row.where}: the row has no {prompt_names[0]!r}. Give it a prompt or remove it.")
    if answer and isinstance(answer.value, bytes):
        raise TreadleError(f"{row.where}, column {answer.column!r}: the answer is binary. Store it as text.")
    # In the layouts of Alpaca and Dolly, the instruction and what it refers to make one prompt.
    extra = _first(row, input_names) if fold(prompt.column) == "instruction" else None
    if extra and isinstance(prompt.value, str) and (text := answer_text(extra.value)).strip():
        prompt = Cell(prompt.column, f"{prompt.value}\n\n{text}")
    images = find_images(row, folder)
    used = {cell.column for cell in (prompt, answer, tools, extra, images) if cell}
    return Task(
        prompt=with_images(read_prompt(prompt, row.where), images, folder, row.where),
        answer=answer_text(answer.value) if answer else "",
        columns={key: plain(value) for key, value in row.values.items() if key not in used},
        tools=read_tools(tools, row.where),
        row=row.index,
        where=row.where,
    )


def _first(row: DataRow, names: list[str]) -> Cell | None:
    for name in names:
        if cell := find(row, name):
            return cell
    return None


def _with_replies(task: Task, replies: list[Message]) -> tuple[str | list[Message], str]:
    """The answer of a chat that already has its reply is there for a grader, not to be trained on."""
    messages = [*as_messages(task.prompt), *replies]
    return (messages, "") if replies or messages[-1]["role"] == "assistant" else (task.prompt, task.answer)


def _reply_text(reply: Message) -> str:
    content = reply.get("content")
    if isinstance(content, list):
        content = "".join(str(part.get("text", "")) for part in content)
    return content or answer_text(reply.get("tool_calls"))
