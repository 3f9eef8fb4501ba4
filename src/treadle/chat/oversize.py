"""Tells that a prompt is far too long without tokenizing all of it, which for megabytes takes gigabytes."""

from treadle.chat.core import Chat
from treadle.types import Message

PIECE = 2**16
SEAM_TOKENS = 16
"""More than a cut between two pieces can add."""


def overlong(chat: Chat, prompt: str | list[Message], limit: int) -> int | None:
    """An estimate of its tokens, if they are surely over `limit`. Templates may drop parts of the model's own turns."""
    contents = [prompt] if isinstance(prompt, str) else [m.get("content") for m in prompt if m["role"] != "assistant"]
    parts = [part for content in contents for part in (content if isinstance(content, list) else [content])]
    values = [part.get("text") if isinstance(part, dict) else part for part in parts]
    texts = [value for value in values if isinstance(value, str)]
    if sum(map(len, texts)) <= max(PIECE, limit):
        return None
    whole = " ".join(text.strip() for text in texts)
    tokens = -SEAM_TOKENS * len(texts)
    for start in range(0, len(whole), PIECE):
        tokens += len(chat.encode_text(whole[start : start + PIECE])) - SEAM_TOKENS
        if tokens > limit and start + PIECE < len(whole):
            return tokens * len(whole) // (start + PIECE)
    return None
