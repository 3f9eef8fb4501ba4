"""Turns prompts into token ids, and ids into text for people."""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from treadle.chat.images import images_in, without_images
from treadle.chat.response_format import DEFAULT_FORMAT
from treadle.chat.tool_prompts import calls_as_text, describe_tools
from treadle.chat.vision import Vision
from treadle.errors import TreadleError
from treadle.runtime.hub import model_folder, read_json
from treadle.types import Message, read_routing
from treadle.types.settings import PathTo, Settings

Tools = list[dict[str, Any]] | None

REMEMBERED_TEXTS = 16

_TURN_MARK = "TREADLE0TURN0MARK"
_SPLIT_MARK = "TREADLE0SPLIT0MARK"


class ChatConfig(Settings):
    """How prompts are rendered."""

    template: Annotated[str, PathTo.FILE] = "model"
    """`model` for the model's own chat template, `none` to send text as it is, or the path of a Jinja file."""
    options: dict[str, Any] = {}  # noqa: RUF012
    """Variables for the template, such as `enable_thinking = false`."""
    image_options: dict[str, Any] = {}  # noqa: RUF012
    """Settings of the model's image processor, such as `do_image_splitting = false`."""


class Chat:
    """A model's tokenizer, chat template, stop ids and limits. Loading it reads no weights."""

    def __init__(self, model: str, config: ChatConfig | None = None, remote_code: bool = False) -> None:
        """With `remote_code`, Python files that come with the model are run, here and when its weights are loaded."""
        from transformers import CONFIG_MAPPING, AutoTokenizer

        config = config or ChatConfig()
        self.model, self.config, self.remote_code = model, config, remote_code
        folder = model_folder(model, code=remote_code)
        shape = read_json(folder / "config.json")
        if "auto_map" in shape and shape.get("model_type") not in CONFIG_MAPPING and not remote_code:
            raise TreadleError(
                f"{model} comes with Python code of its own, which loading it would run. "
                "If you trust that code, set remote_code = true."
            )
        self._replies = DEFAULT_FORMAT
        self.has_vision = "vision_config" in shape
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=remote_code)
        except Exception as error:  # Each kind of tokenizer fails in its own way.
            raise TreadleError(f"The tokenizer of {model} cannot be loaded: {error}") from error
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise TreadleError(f"{model} has no tokenizer. Save one into its folder.")
        self._template = self._choose_template(config.template)
        self._options = config.options
        if self._options and self._template is None:
            raise TreadleError("chat.options is set, but no chat template is in use.")

        if config.image_options:
            _ = self.vision  # Which checks them.

        shape = {**shape, **shape.get("text_config", {})}
        known = max(self.tokenizer.get_vocab().values()) + 1
        # Heads are often padded past the tokenizer. Those rows are not tokens, so nothing samples or scores them.
        self.vocab_size: int = min(known, shape.get("vocab_size", known))
        self.context: int = shape.get("max_position_embeddings") or shape.get("n_positions") or 2**31 - 1
        self.routing = read_routing(shape)
        generation = folder / "generation_config.json"
        declared = read_json(generation).get("eos_token_id") if generation.is_file() else None
        stops = [declared, shape.get("eos_token_id"), self.tokenizer.eos_token_id]
        flat = {token for stop in stops for token in (stop if isinstance(stop, list) else [stop])}
        self.stop_ids: tuple[int, ...] = tuple(sorted(token for token in flat if token is not None))

    def __reduce__(self) -> tuple[Any, ...]:
        return Chat, (self.model, self.config, self.remote_code)

    @cached_property
    def vision(self) -> Vision:
        if not self.has_vision:
            raise TreadleError(f"{self.model} reads only text. For images, choose a vision-language model.")
        return Vision(self.model, model_folder(self.model), self.config.image_options, self.remote_code)

    def check_prompt(self, prompt: Sequence[int]) -> None:
        if not prompt:
            raise TreadleError("The prompt has no tokens.")
        if min(prompt) < 0 or max(prompt) >= self.vocab_size:
            raise TreadleError(f"The prompt has token ids outside the vocabulary of {self.vocab_size}.")
        if len(prompt) > self.context:
            raise TreadleError(f"The prompt has {len(prompt)} tokens, but the model's context is {self.context}.")

    def check_routes(self, routes: np.ndarray | None, prompt_tokens: int) -> None:
        if routes is not None:
            fault = self.routing.fault(routes, min(len(routes), prompt_tokens)) if self.routing else "it has no experts"
            if fault:
                raise TreadleError(f"The model cannot use prompt_routes: {fault}.")

    def locate_images(self, tokens: Sequence[int] | np.ndarray, images: Sequence[bytes]) -> list[np.ndarray]:
        """Where each image lies among the tokens. It is an error if one is unreadable or has no place."""
        return self.vision.locate(tokens, images) if images else []

    @property
    def templated(self) -> bool:
        return self._template is not None

    def encode(self, prompt: str | list[Message], tools: Tools = None) -> list[int]:
        """The ids to send for a prompt, up to where the model starts to write."""
        if self._template is not None:
            return self._encode_pieces(self.render([*map(self._defused, as_messages(prompt))], tools))
        if not isinstance(prompt, str) or tools:
            raise TreadleError(f"Messages and tools need a chat template, and {self.model} is used without one.")
        start = self.tokenizer.bos_token
        return list(self._tokenize(prompt, not (start and prompt.startswith(start))))

    def encode_reply(self, observation: str | list[Message], turn: Sequence[int]) -> list[int]:
        """The ids that follow the model's `turn`: the rest of its ending, the observation, and the next turn's start.

        The history is not rendered again, so a template that would rewrite it cannot change what was sampled.
        """
        if self._template is None:
            if not isinstance(observation, str):
                raise TreadleError(f"Messages need a chat template, and {self.model} is used without one.")
            return self.encode_text(observation)
        history = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _TURN_MARK}]
        _, found, rest = self.render([*history, *map(self._defused, as_messages(observation))]).partition(_TURN_MARK)
        if not found:
            raise TreadleError("The chat template leaves out the model's earlier turns.")
        tokens = self._encode_pieces(rest)
        if len(turn) and turn[-1] in self.stop_ids:  # The model wrote its own end of turn, in place of the template's.
            ending = next((at + 1 for at, token in enumerate(tokens[:2]) if token in self.stop_ids), 0)
            return tokens[ending:]
        return tokens

    def encode_text(self, text: str) -> list[int]:
        """The ids of rendered text, with nothing added: a template writes its own start token."""
        return list(self._tokenize(text, False))

    def render(self, messages: list[Message], tools: Tools = None, *, prompt_model: bool = True) -> str:
        """What the template would leave out of tools and their calls is written into the messages' text."""
        if images := images_in(messages):
            vision = self.vision
            return vision.expand(self._render(as_messages(without_images(messages)), tools, prompt_model), images)
        return self._render(messages, tools, prompt_model)

    def _render(self, messages: list[Message], tools: Tools, prompt_model: bool) -> str:
        if any(message.get("tool_calls") or message.get("role") == "tool" for message in messages):
            messages = messages if self._template_writes_calls else calls_as_text(messages)
        if tools and not self._template_lists_tools:
            messages, tools = describe_tools(messages, tools), None
        if self.has_vision and not self._template_reads_strings:
            messages = [_as_parts(message) for message in messages]
        return self._apply_template(messages, tools, prompt_model)

    def _apply_template(self, messages: list[Message], tools: Tools, prompt_model: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                chat_template=self._template,
                add_generation_prompt=prompt_model,
                tokenize=False,
                **self._options,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise TreadleError(f"The chat template refused these messages: {error}") from error

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def answer_text(self, tokens: Sequence[int]) -> str:
        """Sampled tokens as text, less the stop token. Other special tokens, such as `</think>`, carry meaning."""
        return self.decode(tokens[:-1] if len(tokens) and tokens[-1] in self.stop_ids else tokens)

    def turn_text(self, prompt: Sequence[int], tokens: Sequence[int], stop: Sequence[str] = ()) -> str:
        """What a grader should read: the answer up to any stop string, and `<think>` if the template wrote that."""
        text = self.answer_text(tokens)
        text = text[: min((text.find(string) for string in stop if string in text), default=len(text))]
        return self.opening(prompt) + text

    def opening(self, prompt: Sequence[int]) -> str:
        """What the template has written of the model's turn that changes its meaning."""
        return self._replies.opened_by(self.decode(prompt[-len(self._replies.reasoning_start) - 2 :]))

    def save(self, folder: Path) -> None:
        """Writes the tokenizer, with the template that is in use here."""
        if "vision" in vars(self):
            self.vision.save(folder)
        elif self.has_vision:
            for path in model_folder(self.model).glob("*processor_config.json"):
                shutil.copyfile(path, folder / path.name)
        self.tokenizer.chat_template = self._template
        self.tokenizer.save_pretrained(folder)

    @cached_property
    def _tokenize(self) -> Callable[[str, bool], list[int]]:
        """It remembers the last few texts, since every episode of a group starts with the same one."""
        encode = self.tokenizer.encode
        return lru_cache(REMEMBERED_TEXTS)(lambda text, start: encode(text, add_special_tokens=start, verbose=False))

    @cached_property
    def _template_reads_strings(self) -> bool:
        """Many vision models' templates loop over a message's parts, and would drop plain text without a word."""
        return self._shows_mark([{"role": "user", "content": _TURN_MARK}], None)

    @cached_property
    def _template_lists_tools(self) -> bool:
        function = {"name": _TURN_MARK, "description": "?", "parameters": {"type": "object", "properties": {}}}
        return self._shows_mark([{"role": "user", "content": "?"}], [{"type": "function", "function": function}])

    @cached_property
    def _template_writes_calls(self) -> bool:
        call = {"id": "call00000", "type": "function", "function": {"name": _TURN_MARK, "arguments": {}}}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        return self._shows_mark([{"role": "user", "content": "?"}, turn], None)

    def _shows_mark(self, messages: list[Message], tools: Tools) -> bool:
        try:
            return _TURN_MARK in self._apply_template(messages, tools, False)
        except TreadleError:
            return False

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special)
        return re.compile("|".join(re.escape(token) for token in added if len(token) > 1) or "(?!)")

    def _encode_pieces(self, text: str) -> list[int]:
        return [token for piece in text.split(_SPLIT_MARK) for token in self.encode_text(piece)]

    def _defused(self, message: Message) -> Message:
        """A tool's output may spell a control token. Split, it is encoded as the text that it is."""
        if message.get("role") != "tool" or not isinstance(content := message.get("content"), str):
            return message
        return message | {"content": self._special_tokens.sub(lambda m: m[0][0] + _SPLIT_MARK + m[0][1:], content)}

    def _choose_template(self, choice: str) -> str | None:
        if choice == "none":
            return None
        if choice == "model":
            if self.tokenizer.chat_template:
                return self.tokenizer.get_chat_template()
            legacy = model_folder(self.model) / "chat_template.json"  # Where older processors keep theirs.
            return read_json(legacy).get("chat_template") if legacy.is_file() else None
        if not Path(choice).is_file():
            raise TreadleError(f"chat.template is {choice!r}, which is neither `model`, `none` nor a file.")
        try:
            return Path(choice).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise TreadleError(f"The chat template {choice} is not UTF-8. Save it as that.") from error


def _as_parts(message: Message) -> Message:
    content = message.get("content")
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def as_messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
