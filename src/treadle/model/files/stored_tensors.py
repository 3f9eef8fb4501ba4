"""Reads a saved policy's tensors when they are asked for: from one file, or from the pieces that ranks wrote."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from treadle.errors import TreadleError
from treadle.model.files.policy_files import files_of
from treadle.model.files.weights import MappedFiles

OFFSETS = "DCP_SHARDING_INFO"
"""Where `torch.distributed.checkpoint` notes each piece's place, in a file's header."""


class _Stored(NamedTuple):
    path: Path
    offsets: list[int]
    shape: list[int]


class StoredTensors(Mapping[str, Tensor]):
    """A saved policy's tensors by name, each read when it is asked for."""

    def __init__(self, folder: Path, which: str, without: Collection[str] = ()) -> None:
        self._pieces: dict[str, list[_Stored]] = defaultdict(list)
        for path in files_of(folder, which):
            try:
                with safe_open(path, "pt") as file:
                    places = json.loads((file.metadata() or {}).get(OFFSETS, "{}"))
                    for name in (name for name in file.keys() if name not in without):  # noqa: SIM118
                        shape = file.get_slice(name).get_shape()
                        offsets = places[name]["saved_offsets"] if places else [0] * len(shape)
                        self._pieces[name].append(_Stored(path, offsets, shape))
            except (SafetensorError, OSError) as error:
                raise TreadleError(f"{path} is missing or damaged: {error}") from error
        self._pieces = dict(self._pieces)
        self._files = MappedFiles()
        self.blanks = {name: _blank(name, pieces) for name, pieces in self._pieces.items()}
        """On the meta device."""

    def narrow(self, name: str, axis: int, start: int, length: int) -> Tensor:
        """A slice of a tensor, as `Tensor.narrow` gives it. Only that slice is read."""
        result = None
        for path, offsets, shape in self._pieces[name]:
            low = max(start, offsets[axis])
            high = min(start + length, offsets[axis] + shape[axis])
            if low < high:
                part = self._files.tensor(path, name).narrow(axis, low - offsets[axis], high - low)
                wanted = self.blanks[name].narrow(axis, start, length).shape
                if part.shape == wanted:
                    return part
                if result is None:
                    result = part.new_empty(wanted)
                corner = [low - start if at == axis else offset for at, offset in enumerate(offsets)]
                result[tuple(slice(at, at + size) for at, size in zip(corner, part.shape, strict=True))] = part
        assert result is not None
        return result

    def __getitem__(self, name: str) -> Tensor:
        return self.narrow(name, 0, 0, len(self.blanks[name]))

    def __contains__(self, name: object) -> bool:
        return name in self.blanks

    def __iter__(self) -> Iterator[str]:
        return iter(self.blanks)

    def __len__(self) -> int:
        return len(self.blanks)


def _blank(name: str, pieces: list[_Stored]) -> Tensor:
    shape = [max(each.offsets[at] + each.shape[at] for each in pieces) for at in range(len(pieces[0].shape))]
    if sum(prod(each.shape) for each in pieces) != prod(shape):
        raise TreadleError(f"{pieces[0].path.parent} lacks a part of {name}, or holds one twice.")
    return torch.empty(shape, device="meta")
