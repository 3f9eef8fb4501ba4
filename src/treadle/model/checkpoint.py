"""Reads a checkpoint's tensors under the decoder's names, however transformers happened to save them."""

import logging
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from treadle.errors import TreadleError
from treadle.model.families.table import WeightMap
from treadle.model.weights import read_tensors
from treadle.runtime.hub import model_folder, weight_files

log = logging.getLogger(__name__)

_OTHER_HEAD = re.compile(r"(^|\.)((v|value|reward|critic|score|classifier|classification)(_head)?|mtp)\.")
_COMPARED_ROWS = 4096


class Checkpoint:
    def __init__(self, model: str) -> None:
        self.model, self._files = model, weight_files(model_folder(model, weights=True))

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for name, (_, shape) in self._index.items()}

    def tensor(self, name: str, rows: slice = slice(None)) -> Tensor:
        with safe_open(self._index[name][0], "pt") as file:
            return file.get_slice(name)[rows]

    def has_own_head(self, names: WeightMap) -> bool:
        """Whether it stores a head that is not its embedding. transformers then unties the two."""
        embedding, head = (self._stored_name(f"{name}.weight") for name in (names.embedding, names.head))
        if embedding is None or head is None:
            return False
        if self.shapes[embedding] != self.shapes[head]:
            return True
        parts = (slice(at, at + _COMPARED_ROWS) for at in range(0, self.shapes[head][0], _COMPARED_ROWS))
        return not all(torch.equal(*(self.tensor(name, rows).float() for name in (embedding, head))) for rows in parts)

    def tensors(self, names: WeightMap, tied: bool) -> Iterator[tuple[str, Tensor]]:
        embedding, head = f"{names.embedding}.weight", f"{names.head}.weight"
        report_unused(self.model, filter(_OTHER_HEAD.search, self.shapes))
        for name, tensor in read_tensors(self._files):
            if name.endswith(names.ignored) or _OTHER_HEAD.search(name):
                continue
            if not tensor.is_floating_point() or tensor.element_size() == 1:
                raise TreadleError(f"{self.model} holds {name} as {tensor.dtype}. Use its unquantized checkpoint.")
            if tied and name == head:
                if self._stored_name(embedding) is None:
                    yield embedding, tensor
            elif self._is_bare and name != head:
                yield from _as_published(f"model.{name}", tensor, names)
            else:
                yield from _as_published(name, tensor, names)

    @cached_property
    def _is_bare(self) -> bool:
        """Whether it was saved without the model around it that holds the head."""
        return any(name.startswith("layers.") for name in self.shapes)

    def _stored_name(self, name: str) -> str | None:
        return next((each for each in (name, name.removeprefix("model.")) if each in self.shapes), None)

    @cached_property
    def _index(self) -> dict[str, tuple[Path, tuple[int, ...]]]:
        index: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for path in self._files:
            try:
                with safe_open(path, "pt") as file:
                    index |= {name: (path, tuple(file.get_slice(name).get_shape())) for name in file.keys()}  # noqa: SIM118
            except (SafetensorError, OSError) as error:
                raise TreadleError(f"{path} is missing or damaged: {error}") from error
        return index


def report_unused(model: str, names: Iterable[str]) -> None:
    if unused := sorted(names):
        shown = ", ".join(unused[:4]) + (", ..." if unused[4:] else "")
        log.warning("%s holds tensors that a language model does not use, so they are left out: %s.", model, shown)


def _as_published(name: str, tensor: Tensor, names: WeightMap) -> Iterator[tuple[str, Tensor]]:
    """transformers holds experts stacked and renamed in memory, and some trainers save them so."""
    experts = names.experts
    held = experts and re.fullmatch(
        rf"(.*\.\d+)\.{experts.peft_block}\.(?:(?:gate|router)\.weight|experts\.(gate_up|down)_proj)", name
    )
    if not (experts and held):
        yield name, tensor
        return
    block, parts = f"{held[1]}.{experts.block}", {"gate_up": experts.gate_up, "down": experts.down}.get(held[2])
    if parts is None or "{}" not in parts[0]:
        yield f"{block}.{parts[0] if parts else experts.router}.weight", tensor
        return
    for expert, matrix in enumerate(tensor):
        for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
            yield f"{block}.{part.format(expert)}.weight", rows
