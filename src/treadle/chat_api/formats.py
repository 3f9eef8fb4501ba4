"""The shapes of OpenAI's two kinds of reply."""

import json
import math
from dataclasses import dataclass, field
from typing import Any, Protocol

from treadle.chat.call_syntaxes import ToolCall
from treadle.chat_api.text import BROKEN, Detokenizer
from treadle.types import derive_seed
from treadle.types.sampling import TopLogprobs

Json = dict[str, Any]


@dataclass(frozen=True)
class Scored:
    token: int
    logprob: float
    """NaN for a prompt's first token."""
    likeliest: TopLogprobs
    offset: int


@dataclass
class Piece:
    """Some or all of one choice."""

    text: str = ""
    tokens: list[Scored] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    reasoning: str = ""


def call_id(*parts: int | str) -> str:
    """A tool call's id. It has nine letters and digits, since Mistral's templates accept nothing else."""
    return f"{derive_seed(*parts):016x}"[-9:]


def chat_call(call: ToolCall, id: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}


class Format(Protocol):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, piece: Piece) -> Json: ...

    def chunk(self, piece: Piece, *, first: bool) -> Json: ...

    def logprobs(self, tokens: list[Scored], decoder: Detokenizer) -> Json: ...


class ChatFormat:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self, piece: Piece) -> Json:
        message: Json = {"role": "assistant", "content": piece.text} | _reasoning(piece)
        if piece.calls:
            message |= {"content": piece.text or None, "tool_calls": piece.calls}
        return {"message": message}

    def chunk(self, piece: Piece, *, first: bool) -> Json:
        delta: Json = {"role": "assistant", "content": piece.text} if first else {"content": piece.text}
        if piece.calls:
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(piece.calls)]
        return {"delta": delta | _reasoning(piece)}

    def logprobs(self, tokens: list[Scored], decoder: Detokenizer) -> Json:
        def entry(token: int, logprob: float) -> Json:
            text = decoder.token(token)
            return {"token": text, "logprob": logprob, "bytes": None if BROKEN in text else list(text.encode())}

        return {
            "content": [
                entry(each.token, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.likeliest]}
                for each in tokens
            ]
        }


def _reasoning(piece: Piece) -> Json:
    return {"reasoning_content": piece.reasoning} if piece.reasoning else {}


class TextFormat:
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def whole(self, piece: Piece) -> Json:
        return {"text": piece.text}

    def chunk(self, piece: Piece, *, first: bool) -> Json:
        return {"text": piece.text}

    def logprobs(self, tokens: list[Scored], decoder: Detokenizer) -> Json:
        def likeliest(each: Scored) -> dict[str, float] | None:
            if math.isnan(each.logprob):
                return None
            best: dict[str, float] = {}
            for token, logprob in [*each.likeliest, (each.token, each.logprob)]:
                best.setdefault(decoder.token(token), logprob)  # Parts of characters all read the same.
            return best

        return {
            "tokens": [decoder.token(each.token) for each in tokens],
            "token_logprobs": [None if math.isnan(each.logprob) else each.logprob for each in tokens],
            "top_logprobs": [likeliest(each) for each in tokens],
            "text_offset": [each.offset for each in tokens],
        }
