"""Reads and writes safetensors, and fills a model's views from them. No tensor is ever skipped in silence."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from treadle.errors import TreadleError


@torch.no_grad()
def fill(views: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]], source: str) -> None:
    """Copies each tensor to the view of its name. A tensor that is missing, extra or misshapen is an error."""
    missing = set(views)
    for name, tensor in tensors:
        _check_fit(views, name, tensor, source)
        views[name].copy_(tensor)
        missing.discard(name)
    _check_none_missing(missing, source)


def check_complete(views: Mapping[str, Tensor], tensors: Mapping[str, Tensor], source: str) -> None:
    """Raises what `fill` would raise, before anything is overwritten."""
    for name, tensor in tensors.items():
        _check_fit(views, name, tensor, source)
    _check_none_missing(views.keys() - tensors.keys(), source)


def read_tensors(files: Iterable[Path]) -> Iterator[tuple[str, Tensor]]:
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    yield name, file.get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise TreadleError(f"{path} is missing or damaged: {error}") from error


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise TreadleError(f"{path} could not be written: {error}. Is the disk full?") from error


def _check_fit(views: Mapping[str, Tensor], name: str, tensor: Tensor, source: str) -> None:
    if name not in views:
        raise TreadleError(f"{source} holds {name}, which has no place in this model.")
    if tensor.shape != views[name].shape:
        raise TreadleError(f"{source}: {name} is {list(tensor.shape)}, but the model needs {list(views[name].shape)}.")


def _check_none_missing(missing: set[str], source: str) -> None:
    if missing:
        raise TreadleError(f"{source} lacks {len(missing)} of the model's tensors, such as {min(missing)}.")
