"""Checks and measures the rows of supervised training."""

import logging

from treadle.chat import as_messages
from treadle.chat.oversize import overlong
from treadle.data.demonstrations import Demonstrator
from treadle.errors import TreadleError
from treadle.types import Task

log = logging.getLogger(__name__)


def usable_rows(
    tasks: list[Task], demonstrator: Demonstrator, limit: int, remedy: str, skip_long: bool
) -> tuple[list[Task], list[int]]:
    """Renders every row, so that none can fail in the middle of a run. Returns them and their lengths."""
    usable: list[Task] = []
    lengths: list[int] = []
    faults: list[str] = []
    long: list[str] = []
    for task in tasks:
        written = [*as_messages(task.prompt), {"role": "user", "content": task.answer}]
        if estimate := overlong(demonstrator.chat, written, limit):
            long.append(f"{task.where}: the row is about {estimate} tokens, and the limit is {limit}.")
            continue
        try:
            parts = demonstrator.trajectories(task)
        except TreadleError as error:
            faults.append(f"{task.where}: {error}")
            continue
        length = max(len(part.tokens) for part in parts)
        if length > limit:
            long.append(f"{task.where}: the row is {length} tokens with its replies, and the limit is {limit}.")
        else:
            usable.append(task)
            lengths.append(length)
    if faults:
        raise TreadleError(f"{faults[0]} Rows that cannot be used: {len(faults)}.")
    if long and not (skip_long and usable):
        raise TreadleError(f"{long[0]} Rows over it: {len(long)}. {remedy}")
    if long:
        log.warning("Leaving out %d of %d rows, which are over %d tokens.", len(long), len(tasks), limit)
    return usable, lengths
