"""A frozen vision tower, and what it has made of recent images."""

import hashlib
import inspect
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.chat import Chat
from treadle.errors import TreadleError

CACHE_BYTES = {"cpu": 2**29, "mps": 2**29, "cuda": 2**31}


@dataclass(frozen=True, eq=False)
class Placed:
    """Where an image's features go among a pass's tokens."""

    image: bytes
    slots: np.ndarray
    """For each feature, an index into the flattened tokens, or -1 if its token is not in this pass."""
    scope: str = ""


class Tower:
    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self._features: OrderedDict[tuple[str, bytes], Tensor] = OrderedDict()
        self._bytes = 0

    @contextmanager
    def showing(self, model: Any, images: Sequence[Placed]) -> Iterator[None]:
        """Puts features in place of embeddings. Any other placeholder, such as a sampled one, stays a plain token."""
        features = torch.cat([self._encode(model, each)[torch.from_numpy(each.slots >= 0)] for each in images])
        slots = np.concatenate([each.slots[each.slots >= 0] for each in images])
        slots, first = np.unique(slots, return_index=True)  # Rows that share a prefix name its slots again.

        def substitute(module: Any, inputs: Any, embedded: Tensor) -> Tensor:
            at = torch.from_numpy(slots).to(embedded.device)
            return embedded.flatten(0, 1).index_copy(0, at, features[first].to(embedded)).view_as(embedded)

        with model.get_input_embeddings().register_forward_hook(substitute):
            yield

    @torch.no_grad()
    def _encode(self, model: Any, placed: Placed) -> Tensor:
        key = placed.scope, hashlib.sha256(placed.image).digest()
        if key in self._features:
            self._features.move_to_end(key)
            return self._features[key]
        like, wanted = model.get_input_embeddings().weight, inspect.signature(model.get_image_features).parameters
        inputs = {
            name: value.to(like.device, model.dtype if value.is_floating_point() else None)
            for name, value in self.chat.vision.inputs(placed.image).items()
            if name in wanted
        }
        pieces = model.get_image_features(**inputs, return_dict=True).pooler_output
        features = torch.cat([piece.reshape(-1, piece.shape[-1]) for piece in pieces])
        if len(features) != len(placed.slots):
            raise TreadleError(
                f"The processor of {self.chat.model} gives an image {len(placed.slots)} tokens, but its vision tower "
                f"gives {len(features)}. Check chat.image_options."
            )
        self._features[key] = features
        self._bytes += features.nbytes
        while self._bytes > CACHE_BYTES[like.device.type]:
            self._bytes -= self._features.popitem(last=False)[1].nbytes
        return features
