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
                if weight.dtype == torch.float32 and _fits_in_half(weight):
                    self._packed[weight] = torch.ops.quantized.linear_prepack_fp16(weight, None)

    def product(self, x: Tensor, weight: Tensor) -> Tensor | None:
        """`x @ weight.T`, if the weight is packed."""
        packed: Any = self._packed.get(weight)
        return None if packed is None else torch.ops.quantized.linear_dynamic_fp16(x, packed)


def _fits_in_half(weight: Tensor) -> bool:
    # Of a bfloat16 weight, float16 rounds only values under 1e-5. That must cost less than one float32 rounding.
    errors = torch.stack([torch.dist(rows.half().float(), rows) for rows in weight.split(CHECKED_ROWS)])
    return bool(errors.norm() <= FLOAT32_ROUNDING * weight.norm())
