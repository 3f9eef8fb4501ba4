"""Anthropic's Messages API. A request becomes an OpenAI chat request, so that only the wire differs."""

import json
from collections.abc import AsyncGenerator, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from treadle.chat_api.calls import Reply
from treadle.chat_api.formats import Json, call_id
from treadle.chat_api.shapes import Shape
from treadle.types import Message, Sample


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


class _Text(Shape):
    type: Literal["text"]
    text: str


_Texts = Annotated[list[_Text], BeforeValidator(_as_blocks)]


class _Base64(Shape):
    type: Literal["base64"]
    data: str


class _Image(Shape):
    type: Literal["image"]
    source: _Base64


class _ToolUse(Shape):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Shape):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[Annotated[_Text | _Image, Field(discriminator="type")]], BeforeValidator(_as_blocks)] = (
        Field([])
    )
    is_error: bool | None = None
    status: str | None = None

    def as_chat(self) -> Message:
        """No chat template has a field for a failure, so the text says it, as that of Treadle's own tools does."""
        blocks = list(self.content)
        if self.is_error or self.status == "failed":
            if not (blocks and isinstance(blocks[0], _Text)):
                blocks.insert(0, _Text(type="text", text="Error:"))
            elif not blocks[0].text.startswith("Error"):
                blocks[0] = _Text(type="text", text=f"Error: {blocks[0].text}")
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": _content(blocks)}


class _Thinking(Shape):
    """The turn's own tokens hold it already."""

    type: Literal["thinking", "redacted_thinking"]


_Block = Annotated[_Text | _Image | _ToolUse | _ToolResult | _Thinking, Field(discriminator="type")]


class _Message(Shape):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], BeforeValidator(_as_blocks)]

    def as_chat(self) -> Iterator[Message]:
        texts = [block for block in self.content if isinstance(block, _Text | _Image)]
        results = [block for block in self.content if isinstance(block, _ToolResult)]
        calls = [
            {"id": block.id, "type": "function", "function": {"name": block.name, "arguments": block.input}}
            for block in self.content
            if isinstance(block, _ToolUse)
        ]
        yield from (result.as_chat() for result in results)
        if texts or calls or not results:
            yield {"role": self.role, "content": _content(texts), "tool_calls": calls}


class _Tool(Shape):
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] | None = None

    def as_chat(self) -> Json:
        named = self.model_dump(include={"name", "description"}, exclude_none=True)
        examples = {"examples": self.input_examples} if self.input_examples else {}
        return {"type": "function", "function": named | {"parameters": self.input_schema | examples}}


class _ToolChoice(Shape):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class _OutputConfig(Shape):
    effort: str | None = None
    format: dict[str, Any] | None = None

    def as_chat(self) -> Json:
        schema = self.format and {"type": self.format.get("type"), "json_schema": {"schema": self.format.get("schema")}}
        return {"reasoning_effort": self.effort, "response_format": schema}


class MessagesBody(Shape):
    model_config = ConfigDict(extra="allow")  # The chat request accepts or refuses the rest, by name.

    messages: list[_Message] = Field(min_length=1)
    system: _Texts = Field([])
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice = _ToolChoice()
    output_config: _OutputConfig = _OutputConfig()
    stop_sequences: list[str] | None = None

    def as_chat(self) -> Json:
        system = [{"role": "system", "content": _joined(self.system)}] if self.system else []
        return (self.model_extra or {}) | {
            "messages": [*system, *(message for each in self.messages for message in each.as_chat())],
            "tools": [tool.as_chat() for tool in self.tools or ()],
            "tool_choice": self.tool_choice.as_chat(),
            **self.output_config.as_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "stop": self.stop_sequences,
        }


def whole_message(
    model: str, prompt_tokens: int, sample: Sample, reply: Reply, stopped_by: str | None, id: str
) -> Json:
    """A finished turn as a message. `stopped_by` is the client's stop string, if one ended it."""
    text = [{"type": "text", "text": reply.text}] if reply.text or not reply.calls else []
    thinking = [{"type": "thinking", "thinking": reply.reasoning, "signature": id}] if reply.reasoning else []
    calls = [
        {"type": "tool_use", "id": call_id(id, at), "name": call.name, "input": call.arguments}
        for at, call in enumerate(reply.calls)
    ]
    if calls:
        ended = "tool_use"
    elif stopped_by:
        ended = "stop_sequence"
    else:
        ended = "end_turn"
    return {
        "id": f"msg_{id}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [*thinking, *text, *calls],
        "stop_reason": "max_tokens" if sample.finish == "length" else ended,
        "stop_sequence": stopped_by if ended == "stop_sequence" else None,
        "usage": {"input_tokens": prompt_tokens, "output_tokens": len(sample.tokens)},
    }


async def message_events(message: Json) -> AsyncGenerator[Json, None]:
    """A finished message as a stream."""
    ending, usage = {name: message[name] for name in ("stop_reason", "stop_sequence")}, message["usage"]
    begun: Json = message | dict.fromkeys(ending) | {"content": [], "usage": usage | {"output_tokens": 0}}
    yield {"type": "message_start", "message": begun}
    for index, block in enumerate(message["content"]):
        kind = block["type"]
        if kind in ("text", "thinking"):
            empty = block | {kind: ""}
            delta = {"type": f"{kind}_delta", kind: block[kind]}
        else:
            empty = block | {"input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}


def _joined(texts: list[_Text]) -> str:
    return "\n\n".join(block.text for block in texts)


def _content(blocks: list[_Text | _Image]) -> str | list[Json]:
    texts = [block for block in blocks if isinstance(block, _Text)]
    if len(texts) == len(blocks):
        return _joined(texts)
    return [
        block.model_dump()
        if isinstance(block, _Text)
        else {"type": "image", "url": f"data:;base64,{block.source.data}"}
        for block in blocks
    ]
