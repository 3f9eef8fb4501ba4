"""Warns of columns that look as if the model should see them, and that it will not."""

import logging

from treadle.data.columns import fold
from treadle.types import Task

log = logging.getLogger(__name__)


def warn_of_unread_columns(task: Task) -> None:
    for column, value in task.columns.items():
        if fold(column) == "chat_template_kwargs" and value:
            log.warning("%s: %r is not applied row by row. Put its settings in chat.options.", task.where, column)
        options = value.get("text") if isinstance(value, dict) else value
        if fold(column) in ("choices", "options") and isinstance(options, list) and len(options) > 1:
            shown = str(task.prompt)
            if not all(repr(option)[1:-1] in shown or option in shown for option in options if isinstance(option, str)):
                log.warning(
                    "%s: the model is not shown the column %r. Write the options into the prompt, in a "
                    "file.py:function that gives the rows.",
                    *(task.where, column),
                )
