"""Turns rows into tasks."""

import json
import logging
import math
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from treadle.chat import as_messages
from treadle.chat.messages import arguments_of, plain_messages
from treadle.data import columns
from treadle.data.chats import read_history
from treadle.data.columns import (
    CHAT_NAMES,
    CONVENTIONS,
    FIRST_RELEASE,
    GRADED,
    USUAL_NAMES,
    Cell,
    Conventions,
    find,
    fold,
)
from treadle.data.images import find_images, with_images
from treadle.data.prompts import Prompt, read_prompt, read_replies, read_tools, with_suffix, with_system
from treadle.data.rows import ClassIndex, DataRow, WrittenFloat, plain
from treadle.data.sources import read_rows_expecting, source_folder
from treadle.data.unread import warn_of_unread_columns
from treadle.errors import TreadleError
from treadle.types import Message, Task

log = logging.getLogger(__name__)

_TAKEN = {*FIRST_RELEASE.prompts, *FIRST_RELEASE.replies, "context", "tools", "image", "images"}
"""Recognised columns that rewards get under another name. The others are passed on as columns too."""
_ADD_TO_PROMPTS = ("images", "image", "system_prompt")
_SCHEMAS = re.compile(r"""\s*\[\s*\{.*["']parameters["']""", re.DOTALL)


@dataclass(frozen=True)
class _Layout:
    """The columns of one source."""

    prompts: list[str]
    answers: list[str]
    stand_ins: list[str]
    """Read in a row whose final answer is blank, since a solution holds that too."""
    inputs: list[str]
    tools: Sequence[str]
    extras: bool
    taken: set[str]
    folder: Path | None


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
    tasks = read_tasks(source, prompt_column, answer_column, supervised, CONVENTIONS)
    return with_added_text(tasks, system_prompt, prompt_suffix)


def read_tasks(
    source: str, prompt_column: str | None, answer_column: str | None, supervised: bool, usual: Conventions
) -> list[Task]:
    chosen = {fold(part) for name in (prompt_column, answer_column) if name for part in (name, name.partition(".")[0])}
    rows = read_rows_expecting(source, USUAL_NAMES | chosen)
    shapes = columns.one_of_each_shape(rows)
    if prompt_column is None:
        candidates = [name for name in usual.prompts if name not in chosen]
        if supervised and usual.extras and not answer_column and not columns.recognise(shapes, usual.replies)[0]:
            candidates.sort(key=lambda name: name not in CHAT_NAMES)  # Only a chat can hold the reply.
        prompts = _recognise_prompt(shapes, candidates, source)
    else:
        prompts = columns.require(rows, prompt_column, "data.prompt_column")
    stand_ins: list[str] = []
    if answer_column is None:
        names = [name for name in (usual.replies if supervised else usual.answers) if name not in chosen]
        names = [name for name in names if name in FIRST_RELEASE.replies or _is_filled(name, rows, shapes)]
        answers, rivals = columns.recognise(shapes, names)
        if not supervised and (finals := [name for name in (*answers, *rivals) if name in GRADED]):
            first = columns.recognise(shapes, [name for name in names if name in FIRST_RELEASE.answers])[0]
            stand_ins = first if answers[0] in GRADED else []
            if answers[0] == "label":
                message = "%s: the answer is read from 'label', not %r. Set data.answer_column to choose."
                log.warning(message, source, finals[0])
        if supervised and (rivals := [name for name in rivals if not answers[0].startswith(f"{name}.")]):
            message = "%s: the reply is read from %r, not %r. Set data.answer_column to choose."
            log.warning(message, source, answers[0], rivals[0])
    else:
        answers = columns.require(rows, answer_column, "data.answer_column")
    layout = _Layout(
        prompts=prompts,
        answers=answers,
        stand_ins=stand_ins,
        inputs=[] if prompt_column else [name for name in ("input", "context") if name not in chosen],
        tools=[name for name in usual.tools if any(find(row, name) for row in shapes)],
        extras=usual.extras,
        taken=_TAKEN | chosen | CHAT_NAMES,
        folder=source_folder(source),
    )
    tasks = list(_tasks(rows, layout))
    warn_of_unread_columns(tasks[0])
    if supervised:
        return [_with_replies(task, row, layout, answer_column) for task, row in zip(tasks, rows, strict=True)]
    if answers and (count := sum(map(_ends_with_reply, tasks))):
        message = "%s: %d chat(s) end with an assistant message. It is left out, and the answer is read from %r."
        log.warning(message, source, count, answers[0])
    return [_without_reply(task, is_answer=not answers) if _ends_with_reply(task) else task for task in tasks]


def with_added_text(tasks: list[Task], system_prompt: str | None, prompt_suffix: str) -> list[Task]:
    if prompt_suffix:
        tasks = [replace(task, prompt=with_suffix(task.prompt, prompt_suffix)) for task in tasks]
    if system_prompt:
        tasks = [replace(_noting_text(task), prompt=with_system(task.prompt, system_prompt)) for task in tasks]
    return tasks


def _noting_text(task: Task) -> Task:
    """A TRL function gets text for a row whose prompt is text, even once a system prompt has made messages of it."""
    if not isinstance(task.prompt, str):
        return task
    written = task.written if task.written is not None else {"answer": task.answer} if task.answer else {}
    return replace(task, written=written | {"prompt": task.prompt})


def answer_text(value: Any) -> str:
    """A row's answer as text. Numbers keep their spelling; those stored in binary get the shortest one."""
    if isinstance(value, str):
        return value
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, ClassIndex):
        return value.name
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays.
        value = value.tolist()
    if value is None or (isinstance(value, float) and math.isnan(value)):  # NaN is how pandas says "absent".
        return ""
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f").removesuffix(".0")
    if isinstance(value, list):
        value = [item.name if isinstance(item, ClassIndex) else item for item in value]
    if isinstance(value, (bool, list, tuple, dict)):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _is_filled(name: str, rows: list[DataRow], shapes: list[DataRow]) -> bool:
    return any(find(row, name) for row in shapes) and not all(_is_blank(find(row, name)) for row in rows)


def _is_blank(cell: Cell | None) -> bool:
    return cell is None or not answer_text(cell.value).strip()


def _recognise_prompt(rows: list[DataRow], usual: list[str], source: str) -> list[str]:
    names, passed_over = columns.recognise(rows, usual)
    if not names:
        raise TreadleError(
            f"{rows[0].where}: found no prompt among the columns {list(rows[0].values)!s:.200}. Name one with "
            "data.prompt_column (for `treadle data`, --prompt-column), or call it one of: "
            f"{', '.join(name for name in usual if '.' not in name)}."
        )
    rivals = [name for name in passed_over if name != "input" or "instruction" not in names]
    if rivals:
        log.warning(
            "%s: the prompt is read from %r, not %r. Set data.prompt_column to choose.", source, names[0], rivals[0]
        )
    return names


def _tasks(rows: list[DataRow], layout: _Layout) -> Iterator[Task]:
    """Most large sets have a text and its answer in each row. Those need only one look at their columns."""
    simple: dict[tuple[str, ...], tuple[str, str, list[str]] | None] = {}
    for row in rows:
        if (keys := tuple(values := row.values)) not in simple:
            simple[keys] = _simple_columns(row, layout)
        if found := simple[keys]:
            prompt, answer = values[found[0]], values[found[1]]
            if type(prompt) is str and prompt.lstrip()[:1] not in "[" and type(answer) in (str, int) and answer != "":
                others = {key: plain(values[key]) for key in found[2]}
                usual = type(answer) is str and found[:2] == ("prompt", "answer")
                written = None if usual else _written(row, others)
                yield Task(prompt, str(answer), others, None, row.index, row.where, None, written)
                continue
        yield _task(row, layout)


def _simple_columns(row: DataRow, layout: _Layout) -> tuple[str, str, list[str]] | None:
    """The columns of the prompt, the answer and the rest, if no other column of such a row can change its task."""
    prompt, answer = _first(row, layout.prompts), _first(row, layout.answers)
    if not (prompt and answer and {prompt.column, answer.column} <= row.values.keys()) or layout.stand_ins:
        return None
    if fold(prompt.column) in (*CHAT_NAMES, "instruction") or _first(row, [*layout.tools, *_ADD_TO_PROMPTS]):
        return None
    used = {cell.column for cell in (prompt, answer) if fold(cell.column) in layout.taken}
    return prompt.column, answer.column, [key for key in row.values if key not in used]


def _task(row: DataRow, layout: _Layout) -> Task:
    prompt, answer, tools = _first(row, layout.prompts), _first(row, layout.answers), _tools(row, layout)
    if layout.stand_ins and _is_blank(answer):
        answer = _first(row, layout.stand_ins) or answer
    if prompt is None:
        raise TreadleError(f"{row.where}: the row has no {layout.prompts[0]!r}. Give it a prompt or remove it.")
    if answer and isinstance(answer.value, bytes):
        raise TreadleError(f"{row.where}, column {answer.column!r}: the answer is binary. Store it as text.")
    # In the layouts of Alpaca and Dolly, the instruction and what it refers to make one prompt.
    extra = _first(row, layout.inputs) if fold(prompt.column) == "instruction" else None
    if extra and isinstance(prompt.value, str) and (text := answer_text(extra.value)).strip():
        prompt = Cell(prompt.column, f"{prompt.value}\n\n{text}")
    images = find_images(row, layout.folder)
    used = {
        cell.column for cell in (prompt, answer, tools, extra, images) if cell and fold(cell.column) in layout.taken
    }
    read = with_images(read_prompt(prompt, row.where), images, layout.folder, row.where)
    others = {key: plain(value) for key, value in row.values.items() if key not in used}
    return Task(
        prompt=_with_earlier_messages(read, prompt.column, row) if layout.extras else read,
        answer=_answer(answer, row, layout.extras),
        columns=others,
        tools=read_tools(tools, row.where),
        row=row.index,
        where=row.where,
        written=_written(row, {*others, images.column} if images else others),
    )


def _written(row: DataRow, others: Container[str]) -> dict[str, Any]:
    return {key: plain(value) for key, value in row.values.items() if key != "prompt" and key not in others}


def _answer(cell: Cell | None, row: DataRow, extras: bool) -> str:
    if cell is None:
        return ""
    if not extras:
        return answer_text(plain(cell.value) if isinstance(cell.value, ClassIndex) else cell.value)
    replies = read_replies(cell, row.where) if isinstance(cell.value, dict | list) else []
    return _reply_text(replies[-1], row.where) if replies else answer_text(cell.value)


def _tools(row: DataRow, layout: _Layout) -> Cell | None:
    cell = _first(row, layout.tools)
    # Other data has a column of that name too, for code.
    is_other = cell and fold(cell.column) == "functions" and not _SCHEMAS.match(str(cell.value))
    return None if is_other else cell


def _with_earlier_messages(prompt: Prompt, column: str, row: DataRow) -> Prompt:
    """A column called just `system` counts only in the layouts that define it."""
    is_alpaca = fold(column) == "instruction"
    if is_alpaca and (history := find(row, "history")) and (earlier := read_history(history.value)):
        prompt = [*earlier, *as_messages(prompt)]
    system = _first(row, ["system_prompt", "system"] if is_alpaca or isinstance(prompt, list) else ["system_prompt"])
    if system and isinstance(system.value, str) and system.value.strip():
        has_its_own = as_messages(prompt)[0]["role"] in ("system", "developer")
        return prompt if has_its_own else with_system(prompt, system.value)
    return prompt


def _first(row: DataRow, names: Sequence[str]) -> Cell | None:
    for name in names:
        if cell := find(row, name):
            return cell
    return None


def _with_replies(task: Task, row: DataRow, layout: _Layout, answer_column: str | None) -> Task:
    """The answer of a chat that already has its reply is there for a grader, not to be trained on."""
    reply = _first(row, layout.answers)
    has_own_reply = _ends_with_reply(task) or (reply and fold(reply.column) == "completion")
    label = _first(row, ["kto_tag", "label"] if has_own_reply else ["kto_tag"])
    if not answer_column and label and label.value is False:
        raise TreadleError(
            f"{row.where}: its {label.column} is false, which marks a reply as one not to imitate. Remove such rows, "
            f'or set data.answer_column = "{(reply or label).column}" to train on them.'
        )
    replies = read_replies(reply, row.where)
    if replies or _ends_with_reply(task):
        return replace(task, prompt=[*as_messages(task.prompt), *replies], answer="")
    return task


def _ends_with_reply(task: Task) -> bool:
    return isinstance(task.prompt, list) and task.prompt[-1]["role"] == "assistant"


def _without_reply(task: Task, is_answer: bool) -> Task:
    *prompt, reply = as_messages(task.prompt)
    return replace(task, prompt=prompt, answer=_reply_text(reply, task.where) if is_answer else task.answer)


def _reply_text(reply: Message, where: str) -> str:
    message = plain_messages([reply])[0]
    content = message["content"]
    if isinstance(content, list):
        content = "".join(part.get("text", "") for part in content)
    try:
        for call in () if content else message.get("tool_calls", ()):
            arguments_of(call)
    except TreadleError as error:
        raise TreadleError(f"{where}: its answer is a broken call: {error} Mend or remove the row.") from error
    return content or answer_text(reply.get("tool_calls") or reply.get("function_call"))
