"""OpenAI's requests. An option that is not supported is accepted only where its value asks for nothing."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from treadle.chat import Chat
from treadle.chat.grammars import call_grammar, json_grammar
from treadle.chat.images import images_in
from treadle.chat_api.calls import CallStream
from treadle.chat_api.prompts import Messages, MessagesWithImages, StopStrings, TokenIds, chat_tokens, tokenized
from treadle.chat_api.shapes import Shape, StrictShape
from treadle.types import SamplingParams

DEFAULT_CHAT_TOKENS = 4096
LABELS = {
    *("metadata", "client_metadata", "safety_identifier", "user_profile_id", "workspace_id", "access_programs"),
    *("cache_control", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "diagnostics"),
    *("service_tier", "speed", "prediction", "inference_geo", "storage_routing", "billing_policy"),
    *("server_timeout_minutes", "max_tool_calls"),
}
"""Options for a provider's own records, caches, bills and hosted tools. They have no bearing on the reply."""


class StreamOptions(StrictShape):
    include_usage: bool | None = False
    include_obfuscation: bool | None = None
    """OpenAI pads its events with a field that clients never read."""


class Body(StrictShape):
    """What both kinds of request have."""

    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "logit_bias": ({},),
    }
    """For each unsupported option, the values other than null that change nothing."""

    model: str
    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1)
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop: StopStrings = ()
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None
    """A label for OpenAI's own monitoring, which has no bearing on the reply."""

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        cache = body.get("prompt_cache_options")
        if isinstance(cache, dict) and cache.get("prewarm"):
            raise ValueError("this server does not support prompt_cache_options.prewarm")
        given = {name: value for name, value in body.items() if value not in (None, *cls.neutral.get(name, ()))}
        given = {name: value for name, value in given.items() if name not in LABELS}
        if unsupported := [name for name in given if name not in cls.model_fields]:
            raise ValueError(f"this server does not support {', '.join(unsupported)}")
        return given

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    @abstractmethod
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report, or None for no log-probs at all."""

    @abstractmethod
    async def prompt_tokens(self, chat: Chat, max_tokens: int) -> list[int]: ...

    def call_stream(self, chat: Chat, prompt: list[int]) -> CallStream:
        return CallStream(None)

    def grammar(self, chat: Chat, prompt: list[int]) -> str | None:
        return None

    def params(self, room: int) -> SamplingParams:
        """`room` is how many tokens may follow the prompt."""
        return SamplingParams(
            n=self.n,
            max_tokens=min(max(room, 1), DEFAULT_CHAT_TOKENS) if self.max_tokens is None else self.max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            stop=self.stop,
            seed=self.seed,
            top_logprobs=self.alternatives or 0,
        )


class _Schema(Shape):
    schema_: dict[str, Any] = Field(default_factory=dict, alias="schema")


class _ReplyFormat(StrictShape):
    type: Literal["json_object", "json_schema"]
    json_schema: _Schema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('json_schema goes with the type "json_schema", which needs it')
        return self


class _Name(Shape):
    name: str


class _NamedTool(StrictShape):
    type: Literal["function"]
    function: _Name


class ChatBody(Body):
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = Body.neutral | {
        "tools": ([],),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
        "background": (False,),
        "verbosity": ("medium",),
        "functions": ([],),
        "mcp_servers": ([],),
    }

    messages: Messages
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    response_format: _ReplyFormat | None = None
    parallel_tool_calls: bool = True

    @field_validator("tools")
    @classmethod
    def _only_functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for function in (tool.get("function") for tool in tools):
            if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
                raise ValueError("each tool needs a function with a name")
            schema = function.get("parameters") or {}
            if not (isinstance(schema, dict) and isinstance(schema.get("properties", {}), dict)):
                raise ValueError(f"the parameters of {function['name']} must be the JSON schema of an object")
        return tools

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ")
        if self.tool_choice not in ("auto", "none") and not self._required_tools:
            raise ValueError("tool_choice asks for a tool that is not in tools")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    async def prompt_tokens(self, chat: Chat, max_tokens: int) -> list[int]:
        self.check_calls(chat)
        return await chat_tokens(chat, self.messages, self.tools, max_tokens)

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    def check_calls(self, chat: Chat) -> None:
        if self.tools and self.tool_choice != "none":
            chat.response_format.check_calls()

    def call_stream(self, chat: Chat, prompt: list[int]) -> CallStream:
        return CallStream(
            self.tools if self.tool_choice != "none" else None,
            parallel=self.parallel_tool_calls,
            opening=chat.opening(prompt),
            format=chat.response_format,
            reasons=True,
        )

    def grammar(self, chat: Chat, prompt: list[int]) -> str | None:
        if tools := self._required_tools:
            return call_grammar(chat, chat.opening(prompt), tools)
        if self.response_format is None:
            return None
        given = self.response_format.json_schema
        schema = given.schema_ if given else {"type": "object"}
        return json_grammar(chat, chat.opening(prompt), schema, self.tools if self.tool_choice == "auto" else None)

    @property
    def _required_tools(self) -> list[dict[str, Any]]:
        tools = self.tools or []
        if isinstance(self.tool_choice, _NamedTool):
            return [tool for tool in tools if tool["function"]["name"] == self.tool_choice.function.name]
        return tools if self.tool_choice == "required" else []

    def params(self, room: int) -> SamplingParams:
        params = super().params(room)
        return params if self.max_completion_tokens is None else replace(params, max_tokens=self.max_completion_tokens)


class VisionChatBody(ChatBody):
    messages: MessagesWithImages

    def params(self, room: int) -> SamplingParams:
        return replace(super().params(room), images=images_in(self.messages))


class TextBody(Body):
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = Body.neutral | {"best_of": (1,), "suffix": ("",)}

    prompt: str | TokenIds
    max_tokens: int | None = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0)
    echo: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _only_one(cls, prompt: Any) -> Any:
        is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        if is_batch and len(prompt) > 1:
            raise ValueError("send one prompt in each request; those sent at once share a batch")
        return prompt[0] if is_batch else prompt

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.echo and self.stream:
            raise ValueError("this server does not support echo with stream")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    async def prompt_tokens(self, chat: Chat, max_tokens: int) -> list[int]:
        if not isinstance(self.prompt, str):
            return self.prompt
        start = chat.tokenizer.bos_token
        has_start = bool(start) and self.prompt.startswith(start)
        encode = partial(chat.tokenizer.encode, add_special_tokens=not has_start, verbose=False)
        return await tokenized(encode, self.prompt, max_tokens=max_tokens)

    def params(self, room: int) -> SamplingParams:
        params = super().params(room)
        if self.echo and self.logprobs is not None:
            return replace(params, prompt_logprobs=True, prompt_top_logprobs=self.logprobs)
        return params
