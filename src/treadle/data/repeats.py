"""Finds rows that repeat. Some published sets hold each prompt a hundred times."""

import hashlib
import json
import logging

from treadle.types import Task

log = logging.getLogger(__name__)

NOTABLE_COPIES = 2
"""The mean number of copies from which a run says so."""
_ENCODER = json.JSONEncoder(default=str, skipkeys=True)


def without_repeats(tasks: list[Task], source: str, *, drop: bool) -> list[Task]:
    firsts: dict[object, Task] = {}
    for task in tasks:
        firsts.setdefault(identity_of(task), task)
    if drop and len(firsts) < len(tasks):
        log.info("%s: leaving out %d repeated rows, which leaves %d.", source, len(tasks) - len(firsts), len(firsts))
    elif len(tasks) >= NOTABLE_COPIES * len(firsts):
        log.warning(
            "%s: its %d rows hold only %d different prompts, so one pass repeats each about %.3g times. "
            "data.drop_repeats = true keeps one of each.",
            source,
            len(tasks),
            len(firsts),
            len(tasks) / len(firsts),
        )
    return list(firsts.values()) if drop else tasks


def identity_of(task: Task) -> object:
    """What a task shares with its copies. Without an answer, it is the columns that tell tasks apart."""
    if isinstance(task.prompt, str) and task.answer and task.tools is None:
        return task.prompt, task.answer
    is_chat = isinstance(task.prompt, list) and task.prompt[-1]["role"] == "assistant"
    told_by = [task.prompt, task.tools, task.answer or is_chat or task.columns]
    return hashlib.sha256(_ENCODER.encode(told_by).encode()).digest()
