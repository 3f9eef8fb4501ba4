"""Reads the marks by which other trainers' chats say which messages train."""

import logging
from collections.abc import Iterable
from typing import Any

from treadle.chat.messages import REASONING_KEYS, joined
from treadle.data.answers import answer_text
from treadle.errors import TreadleError
from treadle.types import Message, Task

log = logging.getLogger(__name__)

_OF_SWIFT = ("loss", "loss_scale")
_OF_ANY_ROLE = ("train", "training", "loss_mask")
"""axolotl's and verl's marks, which can also make a user's or a tool's message train."""
MARKS = ("weight", "step_loss_mask", *_OF_SWIFT, *_OF_ANY_ROLE)
"""The first is OpenAI's, and the second slime's."""
_SPANS = ("train_detail", "training_detail")
_READ = frozenset(
    {"role", "content", "name", "tool_calls", "tool_call_id", "function_call", "refusal"}
    | {*REASONING_KEYS, *MARKS, *_SPANS}
)
_TRUTHS = {"true": True, "1": True, "1.0": True, "yes": True, "false": False, "0": False, "0.0": False, "no": False}


def truth_of(value: Any) -> bool | None:
    """A boolean, as JSON or a CSV cell spells it. None for any other value."""
    return _TRUTHS.get(answer_text(value).strip().casefold())


def trains(message: Message) -> bool:
    """Whether the message is a reply to imitate. A mark that Treadle cannot follow is refused."""
    marks = _marks(message)
    if message["role"] != "assistant":
        for key in (*_OF_ANY_ROLE, *_SPANS):
            if marks.get(key) or (key in _SPANS and message.get(key)):
                raise TreadleError(f"a {message['role']} message has {key!r} set, but only replies train. Remove it.")
        return False
    if not all(marks.values()):
        return False
    content = message.get("content")
    parts = [*(content if isinstance(content, list) else ()), *(s for key in _SPANS for s in message.get(key) or ())]
    if not all(all(_marks(part).values()) for part in parts if isinstance(part, dict)):
        raise TreadleError(
            f"a reply marks only some of its text to train, by {_SPANS[0]!r} or in its parts. A reply trains whole or "
            'not at all, so give it "train": true or false in place of those marks.'
        )
    return True


def in_whole_turns(messages: list[Message]) -> list[Message]:
    """Joins the messages of each turn. ms-swift writes its text in pieces that have marks, and then each call."""
    turns: list[Message] = []
    for message in messages:
        last = turns[-1] if turns else {}
        is_marked = any(message.get(key) is not None for key in _OF_SWIFT)
        is_call = bool(message.get("tool_calls")) and not message.get("content")
        goes_on = is_call or is_marked or any(last.get(key) is not None for key in _OF_SWIFT)
        if not (last.get("role") == message["role"] == "assistant" and goes_on):
            turns.append(message)
            continue
        follows_its_first_call = is_call and last.get("tool_calls") and not is_marked
        if trains(last) != trains(message) and not follows_its_first_call:
            raise TreadleError("the messages of one turn differ in 'loss'. A turn trains whole or not at all.")
        content = joined(last.get("content"), message.get("content"), "")
        calls = [*(last.get("tool_calls") or ()), *(message.get("tool_calls") or ())]
        turns[-1] = message | last | {"content": content, "tool_calls": calls or None}
    return turns


def with_mask(messages: list[Message], mask: Any, where: str) -> list[Message]:
    """The messages under a `loss_mask` column, which has a mark for each."""
    if not isinstance(mask, list) or len(mask) != len(messages):
        raise TreadleError(
            f"{where}: loss_mask must have a 0 or a 1 for each of the {len(messages)} messages. Mend or remove it."
        )
    return [message | {"loss_mask": mark} for message, mark in zip(messages, mask, strict=True)]


def name_unread_keys(tasks: Iterable[Task]) -> None:
    """Warns of messages' keys that nothing reads. Logs have many, so they are no reason to stop."""
    named = set(_READ)
    for task in tasks:
        if isinstance(task.prompt, str):
            continue
        for message in task.prompt:
            if message.keys() <= named:
                continue
            if keys := [key for key, value in message.items() if key not in named and value not in (None, "", [])]:
                named.update(keys)
                log.warning(
                    "%s: a message has %s, which Treadle does not read and only passes to the chat template. "
                    'To keep a reply out of training, give it "weight": 0.',
                    task.where,
                    ", ".join(map(repr, keys)),
                )


def _marks(marked: dict[str, Any]) -> dict[str, bool]:
    marks = {}
    for key in MARKS:
        if marked.get(key) is None:
            continue
        truth = truth_of(marked[key])
        if truth is None:
            raise TreadleError(f"a message has the {key} {marked[key]!r:.40}. Give it 0 to leave it out, or else 1.")
        marks[key] = truth
    return marks
