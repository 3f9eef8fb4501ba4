"""A model's Jinja chat template, and the means to try it on made-up messages."""

import re
import uuid
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from treadle.chat.messages import Tools, as_parts
from treadle.errors import TreadleError
from treadle.types import Message

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|◁/?\w+▷")
"""What control tokens look like."""

_SECRET = uuid.uuid4().hex[:12]  # So that no real text holds a mark.


def mark(name: str | int) -> str:
    """A word that can be found again in what a template writes. It is a valid name for a tool or an argument."""
    return f"z{_SECRET}{name}z"


QUESTION = mark("question")
ANSWER = mark("answer")
NEXT_QUESTION = mark("next")
ASKED: Message = {"role": "user", "content": QUESTION}
ANSWERED: Message = {"role": "assistant", "content": ANSWER}


class Template:
    def __init__(self, tokenizer: Any, sources: Mapping[str, str], options: Mapping[str, Any]) -> None:
        """`sources` has a `default`, and for some models a `tool_use`."""
        self.tokenizer = tokenizer
        self.sources = sources
        self.options = options

    def apply(self, messages: list[Message], tools: Tools = None, *, prompt_model: bool = False) -> str:
        if not self._reads_strings:
            messages = [message | {"content": as_parts(message["content"])} for message in messages]
        return self._run(messages, tools, prompt_model)

    def tried(self, messages: list[Message], tools: Tools = None, *, prompt_model: bool = False) -> str:
        """What the template writes for these messages, or nothing if it refuses them."""
        try:
            return self.apply(messages, tools, prompt_model=prompt_model)
        except TreadleError:
            return ""

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self.sources.values())

    @cached_property
    def prompted(self) -> str:
        """A question, up to where the model starts to write."""
        return self.tried([ASKED], prompt_model=True)

    def control_tokens(self, text: str) -> list[int]:
        """The control tokens that the text begins with."""
        found = []
        for token in self.tokenizer.encode(text, add_special_tokens=False):
            if piece := self.tokenizer.decode([token]).strip():
                if token not in self._added and not TAG.fullmatch(piece):
                    break
                found.append(token)
        return found

    def standalone_sources(self) -> dict[str, str]:
        """Sources in which the options are the defaults, so that other programs write the same prompts."""
        defaults = "".join(
            f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
            for name, value in self.options.items()
            if name.isidentifier()
        )
        return {name: defaults + source for name, source in self.sources.items()}

    def _run(self, messages: list[Message], tools: Tools, prompt_model: bool) -> str:
        source = self.sources.get("tool_use" if tools else "default", self.sources["default"])
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=source,
                add_generation_prompt=prompt_model,
                tokenize=False,
                **self.options,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise TreadleError(f"The chat template refused these messages: {error}") from error

    @cached_property
    def _added(self) -> set[int]:
        return set(self.tokenizer.added_tokens_decoder)

    @cached_property
    def _reads_strings(self) -> bool:
        """Whether content may be plain text. Many vision templates loop over parts, and would drop text in silence."""

        def shows(content: Any) -> bool:
            try:
                return QUESTION in self._run([{"role": "user", "content": content}], None, False)
            except TreadleError:
                return False

        return shows(QUESTION) or not shows(as_parts(QUESTION))


def shared_start(first: str, second: str) -> int:
    """The length of what both texts begin with, not counting half a tag."""
    length = next((at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), None)
    if length is None:
        return min(len(first), len(second))
    halves = (tag.start() for text in (first, second) for tag in TAG.finditer(text) if tag.start() < length < tag.end())
    return min(halves, default=length)
