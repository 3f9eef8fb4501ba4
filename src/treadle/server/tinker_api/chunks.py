"""Joins the chunks of a `ModelInput`. An image chunk stands for all the tokens that the model's processor gives it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from treadle.chat_api.refusals import Refusal
from treadle.server.service import Service


@dataclass(frozen=True)
class Picture:
    data: bytes
    expected_tokens: int | None


def join_chunks(chunks: Iterable[np.ndarray | Picture], service: Service) -> tuple[np.ndarray, tuple[bytes, ...]]:
    """The tokens and the images. It decodes the images, so it suits a thread."""
    pieces = [np.empty(0, np.int32)]
    images = []
    length = 0
    for chunk in chunks:
        if isinstance(chunk, Picture):
            service.check_length(length)
            tokens = service.chat.vision.tokens(chunk.data)
            if chunk.expected_tokens not in (None, len(tokens)):
                raise Refusal(f"An image is {len(tokens)} tokens, but its expected_tokens is {chunk.expected_tokens}.")
            images.append(chunk.data)
        pieces.append(tokens if isinstance(chunk, Picture) else chunk)
        length += len(pieces[-1])
    return np.concatenate(pieces), tuple(images)


def unknown_chunk(kind: str | None) -> Refusal:
    return Refusal(f"This server takes text and image chunks, not one of type {kind}.")
