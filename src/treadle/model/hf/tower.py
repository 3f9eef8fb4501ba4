"""A frozen vision tower, and what it has made of recent images."""

import hashlib
import inspect
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.chat import Chat
from treadle.errors import TreadleError
from treadle.model.adapter_shape import TOWER
from treadle.model.hf.linears import Linear, adapted
from treadle.model.hf.pretrained import load_tower
from treadle.ops import LowRank

CACHE_BYTES = {"cpu": 2**29, "mps": 2**29, "cuda": 2**31}


@dataclass(frozen=True, eq=False)
class Placed:
    """Where an image's features go among a pass's tokens."""

    image: bytes
    slots: np.ndarray
    """For each feature, an index into the flattened tokens, or -1 if its token is not in this pass."""
    scope: str = ""
    adapter: Mapping[str, LowRank] = field(default_factory=dict)
    """That of its row, which may update the tower too."""


class Tower:
    """Encodes images, and caches the features of the most recent."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        self._features: OrderedDict[tuple[str, bytes], Tensor] = OrderedDict()
        self._bytes = 0

    @contextmanager
    def showing(self, model: Any, images: Sequence[Placed]) -> Iterator[None]:
        """Puts features in place of embeddings. Any other placeholder, such as a sampled one, stays a plain token."""
        self.chat.vision.check_placeholders_suffice()
        slots, features = self._gather(model, images)

        def substitute(module: Any, inputs: Any, embedded: Tensor) -> Tensor:
            at = torch.from_numpy(slots).to(embedded.device)
            return embedded.flatten(0, 1).index_copy(0, at, features.to(embedded)).view_as(embedded)

        with model.get_input_embeddings().register_forward_hook(substitute):
            yield

    def _gather(self, model: Any, images: Sequence[Placed]) -> tuple[np.ndarray, Tensor]:
        # Rows that share a prefix name its images again.
        images = list({each.slots.tobytes(): each for each in images}.values())
        features = torch.cat([self._encode(model, each)[torch.from_numpy(each.slots >= 0)] for each in images])
        slots, first = np.unique(np.concatenate([each.slots[each.slots >= 0] for each in images]), return_index=True)
        return slots, features[first]

    @torch.inference_mode(False)
    @torch.no_grad()
    def _encode(self, model: Any, placed: Placed) -> Tensor:
        updates = {name: each for name, each in placed.adapter.items() if TOWER.match(name) and "audio" not in name}
        key = placed.scope, _digest(placed.image, updates)
        if key in self._features:
            self._features.move_to_end(key)
            return self._features[key]
        like = next(model.parameters())
        wanted = inspect.signature(model.get_image_features).parameters
        inputs = {
            name: value.to(like.device, model.dtype if value.is_floating_point() else None)
            for name, value in self.chat.vision.inputs(placed.image).items()
            if name in wanted
        }
        with adapted({name: self._linear(model, name) for name in updates}, updates):
            output = model.get_image_features(**inputs, return_dict=True)
        depths = output.pooler_output, *(getattr(output, "deepstack_features", None) or ())
        features = torch.cat([_as_rows(each) for each in depths], -1)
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

    def _linear(self, model: Any, name: str) -> Linear:
        try:
            return Linear(name, model.get_submodule(name), frozenset())
        except AttributeError as error:
            raise TreadleError(f"The adapter updates {name}, which {self.chat.model} does not have.") from error


class LoneTower(Tower):
    """A vision tower for the decoder. It is loaded when the first image comes, without its language model."""

    def __init__(self, chat: Chat, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(chat)
        self._device = device
        self._dtype = dtype

    def features(self, images: Sequence[Placed]) -> tuple[np.ndarray, Tensor]:
        """The slots, and for each its features for the embedding and for any early layers, side by side."""
        return self._gather(self._model, images)

    @cached_property
    def _model(self) -> Any:
        with torch.inference_mode(False):
            return load_tower(self.chat, self._dtype).to(self._device).eval().requires_grad_(False)


def _digest(image: bytes, updates: Mapping[str, LowRank]) -> bytes:
    digest = hashlib.sha256(image)
    for name, update in updates.items():
        digest.update(f"{name} {update.scale}".encode())
        for factor in (update.a, *update.b):
            digest.update(factor.detach().float().cpu().numpy().tobytes())
    return digest.digest()


def _as_rows(pieces: Any) -> Tensor:
    if torch.is_tensor(pieces):
        pieces = [pieces]
    return torch.cat([piece.reshape(-1, piece.shape[-1]) for piece in pieces])
