"""Moves weights between the decoder's fused tensors and the names of a Hugging Face checkpoint."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar, cast

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from treadle.errors import TreadleError
from treadle.model.decoder import Decoder
from treadle.model.hf.decoder import HfModel
from treadle.model.layers.experts import ExpertStack
from treadle.model.layers.parts import Norm, Projection
from treadle.ops import Ops, choose_ops
from treadle.runtime.device import make_current

AnyDecoder = Decoder | HfModel
D = TypeVar("D", bound=AnyDecoder)

Substitute = Callable[[Tensor], Tensor]
"""Maps a parameter to a tensor of its shape, such as its gradient or its optimizer state."""


def checkpoint_views(decoder: AnyDecoder, of: Substitute = Tensor.detach) -> dict[str, Tensor]:
    """Views of the decoder's parameters under their checkpoint names. Writing to a view writes to the parameter."""
    if isinstance(decoder, HfModel):
        return {name: of(parameter) for name, parameter in decoder.trainable().items()}
    views = {"model.embed_tokens.weight": of(decoder.embedding)}
    for module in decoder.modules():
        if isinstance(module, Norm):
            views[f"{module.name}.weight"] = of(module.weight)
        elif isinstance(module, ExpertStack):
            views |= module.checkpoint_views(of(module.weight))
        elif isinstance(module, Projection) and module.weight is not decoder.embedding:
            for kind, parameter in module.named_parameters():
                fused = of(parameter)
                views |= {f"{name}.{kind}": fused[columns] for name, columns in module.columns().items()}
    return views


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


def clone_decoder(decoder: D, dtype: torch.dtype | None = None) -> D:
    if isinstance(decoder, HfModel):
        return cast(D, decoder.clone(dtype or decoder.dtype))
    ops = decoder.ops
    if dtype and type(ops) is not Ops:
        make_current(decoder.device)
        ops = choose_ops(decoder.device, dtype, decoder.arch.sizes, exact=ops.exact)
    twin = Decoder(decoder.arch, ops, dtype or decoder.dtype).materialize(decoder.device)
    twin.load_state_dict(decoder.state_dict())
    return cast(D, twin)


def _check_fit(views: Mapping[str, Tensor], name: str, tensor: Tensor, source: str) -> None:
    if name not in views:
        raise TreadleError(f"{source} holds {name}, which has no place in this model.")
    if tensor.shape != views[name].shape:
        raise TreadleError(f"{source}: {name} is {list(tensor.shape)}, but the model needs {list(views[name].shape)}.")


def _check_none_missing(missing: set[str], source: str) -> None:
    if missing:
        raise TreadleError(f"{source} lacks {len(missing)} of the model's tensors, such as {min(missing)}.")
