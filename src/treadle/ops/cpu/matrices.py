"""The forms of weights that a CPU multiplies quickest."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.matrix import Matrix
from treadle.ops.reference import group_sizes

FEW_ROWS = range(3, 129)
ROW_MULTIPLE = 8
FLOAT32_ROUNDING = 2.0**-24
CHECKED_ROWS = 1024


class CpuMatrix(Matrix):
    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if (rows := len(x)) not in FEW_ROWS:
            return super().product(x, bias)
        # BLAS repacks one operand on every call. This way round it is the small one, which is a third faster.
        padded = F.pad(x, (0, 0, 0, -rows % ROW_MULTIPLE)) if rows % ROW_MULTIPLE and rows > 4 else x
        y = torch.mm(self.weight, padded.T).T[:rows].contiguous()
        return y if bias is None else y.add_(bias)


class PackedMatrix(Matrix):
    """Frozen weights with a second copy in 16 bits, for products in float32.

    Decoding reads every weight for a few rows' worth of arithmetic, so memory sets its pace. Checkpoints are nearly
    always 16-bit, and widening them adds no information. FBGEMM's kernel keeps them narrow and pre-packed, widens them
    in registers and sums in float32.
    """

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight)
        matrices = weight if weight.ndim == 3 else [weight]
        self._packed = [torch.ops.quantized.linear_prepack_fp16(matrix.float(), None) for matrix in matrices]

    @staticmethod
    def loses_nothing(weight: Tensor) -> bool:
        """Of a bfloat16 weight, float16 rounds only values under 1e-5. That must cost less than a float32 rounding."""
        if torch.backends.quantized.engine not in ("x86", "fbgemm") or not hasattr(
            torch.ops.quantized, "linear_prepack_fp16"
        ):
            return False
        chunks = (rows.float() for rows in weight.flatten(0, -2).split(CHECKED_ROWS))
        error, size = torch.tensor([[torch.dist(rows.half().float(), rows), rows.norm()] for rows in chunks]).norm(
            dim=0
        )
        return bool(error <= FLOAT32_ROUNDING * size)

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y = torch.ops.quantized.linear_dynamic_fp16(x.float(), self._packed[0]).to(x.dtype)
        return y if bias is None else y.add_(bias)

    def grouped_product(self, x: Tensor, counts: list[int]) -> Tensor:
        """Each run of rows times its own matrix of the stack."""
        runs = zip(x.float().split(counts), self._packed, strict=True)
        return torch.cat([torch.ops.quantized.linear_dynamic_fp16(*run) for run in runs if len(run[0])]).to(x.dtype)


class FrozenGroupedLinear(torch.autograd.Function):
    """Experts' products over packed weights. It keeps nothing but the sizes of the groups."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stack: PackedMatrix, ends: Tensor) -> Tensor:
        ctx.weight, ctx.counts = stack.weight, group_sizes(ends)
        return stack.grouped_product(x, ctx.counts)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = dy.new_empty(len(dy), ctx.weight.shape[-1])
        for rows, matrix, out in zip(dy.split(ctx.counts), ctx.weight, dx.split(ctx.counts), strict=True):
            torch.mm(rows, matrix, out=out)
        return dx, None, None
