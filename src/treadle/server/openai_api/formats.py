"""The shapes of OpenAI's two kinds of reply."""

import math
from dataclasses import dataclass, field
from typing import Any, Protocol

from treadle.server.openai_api.text import BROKEN, Decoder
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


class Format(Protocol):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, text: str) -> Json: ...

    def chunk(self, text: str, *, first: bool) -> Json: ...

    def logprobs(self, tokens: list[Scored], decoder: Decoder) -> Json: ...


class ChatFormat:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def whole(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def chunk(self, text: str, *, first: bool) -> Json:
        return {"delta": {"role": "assistant", "content": text} if first else {"content": text}}

    def logprobs(self, tokens: list[Scored], decoder: Decoder) -> Json:
        def entry(token: int, logprob: float) -> Json:
            text = decoder.token(token)
            return {"token": text, "logprob": logprob, "bytes": None if BROKEN in text else list(text.encode())}

        return {
            "content": [
                entry(each.token, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.likeliest]}
                for each in tokens
            ]
        }


class TextFormat:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def whole(self, text: str) -> Json:
        return {"text": text}

    def chunk(self, text: str, *, first: bool) -> Json:
        return {"text": text}

    def logprobs(self, tokens: list[Scored], decoder: Decoder) -> Json:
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
