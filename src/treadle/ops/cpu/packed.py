"""Float32 products over weights that are stored in 16 bits.

Decoding reads every weight for a few rows' worth of arithmetic, so memory sets its pace. Checkpoints are nearly always
16-bit, and widening them adds no information. FBGEMM's kernel keeps them narrow and pre-packed, widens them in
registers and sums in float32.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

FLOAT32_ROUNDING = 2.0**-24
CHECKED_ROWS = 1024


class PackedWeights:
    def __init__(self) -> None:
        self._packed = WeakTensorKeyDictionary()

    def add(self, weights: Iterable[Tensor]) -> None:
        """Packs those that lose nothing by it. They must never change afterwards."""
        if torch.backends.quantized.engine in ("x86", "fbgemm") and hasattr(torch.ops.quantized, "linear_prepack_fp16"):
            for weight in weights:
                if weight not in self._packed and _fits_in_half(weight):
                    matrices = weight if weight.ndim == 3 else [weight]
                    self._packed[weight] = [torch.ops.quantized.linear_prepack_fp16(m.float(), None) for m in matrices]

    def __contains__(self, weight: Tensor) -> bool:
        return weight in self._packed

    def grouped_product(self, x: Tensor, weight: Tensor, counts: list[int]) -> Tensor:
        """Each run of rows times its own matrix of a packed stack."""
        runs = zip(x.float().split(counts), self._packed[weight], counts, strict=True)
        return torch.cat([_multiply(rows, packed) for rows, packed, count in runs if count]).to(x.dtype)

    def product(self, x: Tensor, weight: Tensor) -> Tensor | None:
        """`x @ weight.T`, if the weight is packed."""
        packed: Any = self._packed.get(weight)
        return None if packed is None else _multiply(x.float(), packed[0]).to(x.dtype)


def _multiply(x: Tensor, packed: Any) -> Tensor:
    return torch.ops.quantized.linear_dynamic_fp16(x, packed)


def _fits_in_half(weight: Tensor) -> bool:
    # Of a bfloat16 weight, float16 rounds only values under 1e-5. That must cost less than one float32 rounding.
    chunks = (rows.float() for rows in weight.flatten(0, -2).split(CHECKED_ROWS))
    error, size = torch.tensor([[torch.dist(rows.half().float(), rows), rows.norm()] for rows in chunks]).norm(dim=0)
    return bool(error <= FLOAT32_ROUNDING * size)
