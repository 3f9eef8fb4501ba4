"""Warns of columns that look as if the model should see them, and that it will not."""

import logging

from treadle.data.columns import fold
from treadle.types import Task

log = logging.getLogger(__name__)

_NOT_SHOWN = (
    "%s: the model is not shown the column %r. Write %s into the prompt, in a file.py:function that gives the rows."
)


def warn_of_unread_columns(task: Task) -> None:
    for column, value in task.columns.items():
        if fold(column) == "chat_template_kwargs" and value:
            log.warning("%s: %r is not applied row by row. Put its settings in chat.options.", task.where, column)
        is_passage = fold(column) in ("context", "passage") and isinstance(value, str)
        if is_passage and not _is_shown(value.strip(), task):
            log.warning(_NOT_SHOWN, task.where, column, "it")
        options = value.get("text") if isinstance(value, dict) else value
        is_options = fold(column) in ("choices", "options") and isinstance(options, list) and len(options) > 1
        if is_options and not all(_is_shown(option, task) for option in options or () if isinstance(option, str)):
            log.warning(_NOT_SHOWN, task.where, column, "the options")


def _is_shown(text: str, task: Task) -> bool:
    shown = str(task.prompt)
    return text in shown or repr(text)[1:-1] in shown
