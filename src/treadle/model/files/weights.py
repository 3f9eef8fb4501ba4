"""Reads and writes safetensors, and fills a model's views from them. No tensor is ever skipped in silence."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from treadle.errors import TreadleError
from treadle.runtime.buckets import in_buckets
from treadle.runtime.hub import WEIGHT_INDEX, WEIGHTS

FILE_BYTES = 2**30
REOPEN_BYTES = 2**27


@torch.no_grad()
def fill(views: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]], source: str) -> None:
    """Copies each tensor to the view of its name. A tensor that is missing, extra or misshapen is an error."""
    missing = set(views)
    for name, tensor in tensors:
        check_fit(views, name, tensor, source)
        views[name].copy_(tensor)
        missing.discard(name)
    check_none_missing(missing, source)


def check_complete(views: Mapping[str, Tensor], tensors: Mapping[str, Tensor], source: str) -> None:
    """Raises what `fill` would raise, before anything is overwritten."""
    for name, tensor in tensors.items():
        check_fit(views, name, tensor, source)
    check_none_missing(views.keys() - tensors.keys(), source)


def read_tensors(files: Iterable[Path]) -> Iterator[tuple[str, Tensor]]:
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    yield name, file.get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise TreadleError(f"{path} is missing or damaged: {error}") from error


class MappedFiles:
    """Tensors as views of their files. Opening one takes as long as its header, and what is read stays resident."""

    def __init__(self) -> None:
        self._open: dict[Path, Any] = {}
        self._given = 0

    def tensor(self, path: Path, name: str) -> Tensor:
        if self._given > REOPEN_BYTES:
            self._open = {}
            self._given = 0
        if path not in self._open:
            self._open[path] = safe_open(path, "pt")
        tensor = self._open[path].get_tensor(name)
        self._given += tensor.nbytes
        return tensor


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise TreadleError(f"{path} could not be written: {error}. Is the disk full?") from error
    share_like_folder(path)


def share_like_folder(path: Path) -> None:
    """Gives a file its folder's permissions. safetensors leaves a file readable by its owner alone."""
    with contextlib.suppress(OSError):  # Some network mounts have no permissions.
        path.chmod(path.parent.stat().st_mode & 0o666)


def write_model(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> set[str]:
    """Writes a model as transformers lays it out, one file's tensors at a time. Returns the tensors' names."""
    files: list[list[str]] = []
    total = 0
    for bucket in in_buckets(tensors, FILE_BYTES):
        write_tensors(bucket, folder / f"{len(files)}.part")
        files.append(list(bucket))
        total += sum(tensor.nbytes for tensor in bucket.values())
        bucket.clear()
    places: dict[str, str] = {}
    for index, names in enumerate(files):
        file = f"model-{index + 1:05}-of-{len(files):05}.safetensors" if len(files) > 1 else WEIGHTS
        (folder / f"{index}.part").rename(folder / file)
        places |= dict.fromkeys(names, file)
    if len(files) > 1:
        weight_index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / WEIGHT_INDEX).write_text(json.dumps(weight_index, indent=2))
    return set(places)


def check_fit(views: Mapping[str, Tensor], name: str, tensor: Tensor, source: str) -> None:
    if name not in views:
        raise TreadleError(f"{source} holds {name}, which has no place in this model.")
    if tensor.shape != views[name].shape:
        raise TreadleError(f"{source}: {name} is {list(tensor.shape)}, but the model needs {list(views[name].shape)}.")


def check_none_missing(missing: set[str], source: str) -> None:
    if missing:
        raise TreadleError(f"{source} lacks {len(missing)} of the model's tensors, such as {min(missing)}.")
