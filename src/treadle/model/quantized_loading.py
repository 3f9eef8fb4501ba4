"""Fills a decoder whose matrices stay quantised. Only one tensor at a time is ever held at full precision."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from treadle.errors import TreadleError
from treadle.model.decoder import Decoder
from treadle.model.files.checkpoint import ModelFiles
from treadle.model.files.weights import fill
from treadle.model.quant.formats import LANES
from treadle.ops.codes import Codes
from treadle.ops.quantized import QuantizedMatrix

Part = Codes | Tensor


def load_quantized(decoder: Decoder, files: ModelFiles, device: torch.device, bits: int | None) -> None:
    """Fills the decoder from the files.

    With `bits`, the matrices that the files hold at full precision are rounded to that many.
    """
    decoder.materialize(device, without=decoder.quantizable())
    views = files.laid_out(decoder.checkpoint_views(lambda parameter: parameter), decoder.arch) | decoder.constants()
    waiting: dict[Tensor, dict[int, Part]] = defaultdict(dict)

    def take(name: str, value: Part) -> Tensor:
        """Returns what is left for `fill` to check and copy."""
        view = views.get(name)
        if view is None or not view.is_meta:
            return value.widened(torch.float32) if isinstance(value, Codes) else value
        whole = view if view._base is None else view._base
        inputs = whole.shape[-1]
        if isinstance(value, Codes) and (len(value) * inputs, value.inputs) != (view.numel(), inputs):
            return torch.empty(len(value), value.inputs, device="meta")
        if isinstance(value, Tensor):
            if value.shape != view.shape:
                return value
            value = (value if view.stride(-1) == 1 else value.mT).reshape(-1, inputs).to(device)
            value = _rounded(value, bits, name) if bits else value.to(decoder.dtype)
        parts = waiting[whole]
        parts[int(view.storage_offset())] = value.to(device)
        if sum(map(len, parts.values())) * inputs == whole.numel():
            _install(decoder, whole, [part for _, part in sorted(waiting.pop(whole).items())], name)
        return view

    fill(views, ((name, take(name, value)) for name, value in files.as_stored(decoder.arch, views)), files.model)


def _rounded(weight: Tensor, bits: int, name: str) -> Codes:
    if weight.shape[1] % LANES:
        raise TreadleError(
            f"quantize needs layers whose inputs are a multiple of {LANES}, and {name} has {weight.shape[1]}."
        )
    return Codes.rounding(weight, bits)


def _install(decoder: Decoder, whole: Tensor, parts: list[Part], name: str) -> None:
    codes = [part for part in parts if isinstance(part, Codes)]
    dense = [part for part in parts if isinstance(part, Tensor)]
    if not codes:
        decoder.replace_matrix(whole, nn.Parameter(torch.cat(dense).view(whole.shape), requires_grad=False))
        return
    if not dense and all(codes[0].is_like(part) for part in codes):
        parts = [Codes.joined(codes)]
    elif whole.ndim == 3:
        raise TreadleError(f"The experts beside {name} are not all quantized in one way.")
    decoder.replace_matrix(whole, QuantizedMatrix(whole, parts, decoder.ops))
