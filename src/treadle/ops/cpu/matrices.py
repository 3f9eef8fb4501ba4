"""The forms of weights that a CPU multiplies quickest."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.cpu.products import ProductKernel, in_pairs, term
from treadle.ops.matrix import Matrix
from treadle.ops.reference import group_sizes

FEW_ROWS = range(3, 129)
ROWS_TO_PACK_FOR, MANY_ROWS = 4, 256
ROW_MULTIPLE = 8
CHECKED_ROWS = 1024


class CpuMatrix(Matrix):
    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if (rows := len(x)) not in FEW_ROWS:
            return super().product(x, bias)
        # BLAS repacks one operand on every call. This way round it is the small one, which is a third faster.
        padded = F.pad(x, (0, 0, 0, -rows % ROW_MULTIPLE)) if rows % ROW_MULTIPLE and rows > 4 else x
        y = torch.mm(self.weight, padded.T).T[:rows].contiguous()
        return y if bias is None else y.add_(bias)


class OneDnnMatrix(Matrix):
    """Frozen bfloat16 weights, packed once for a processor that has AMX."""

    def __init__(self, weight: Tensor, products: ProductKernel) -> None:
        super().__init__(weight)
        self._products = products

    @cached_property
    def _packed(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight.detach())

    @cached_property
    def _panels(self) -> "PackedMatrix":
        return PackedMatrix(self.weight, self._products)

    def unrounded_product(self, x: Tensor) -> Tensor:
        return self._panels.unrounded_product(x)

    @cached_property
    def _transposed(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight.detach().T.contiguous())

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), self._packed, bias, "none", [], "")

    def input_gradient(self, dy: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(dy.contiguous(), self._transposed, None, "none", [], "")


class KernelMatrix(Matrix):
    """Contiguous weights, which `products.c` multiplies as they are. They may change, or move."""

    def __init__(self, weight: Tensor, products: ProductKernel) -> None:
        super().__init__(weight)
        self.products = products

    def factor(self, rows: int) -> bytes | None:
        """For a product with so many rows, unless torch's is quicker."""
        return self.products.factor(self.weight.T) if rows >= ROWS_TO_PACK_FOR else None

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return _Linear.apply(self, x, self.weight, bias)

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if (factor := self.factor(len(x))) is None:
            return super().product(x, bias)
        operand = self.products.operand(x)
        return self.products.sum(x.new_empty(len(x), len(self.weight)), [term(operand, factor)], bias)

    def unrounded_product(self, x: Tensor) -> Tensor:
        return self.product(x.float(), None) if self.factor(len(x)) else super().unrounded_product(x)

    def input_gradient(self, dy: Tensor) -> Tensor:
        return self.products.times(dy, self.weight, dy.dtype) if self.products.takes_many else dy @ self.weight


class PackedMatrix(KernelMatrix):
    """Frozen weights with a second copy in bfloat16, in the order that `products.c` reads.

    Decoding reads every weight for a few rows' worth of arithmetic, so memory sets its pace. Checkpoints are nearly
    always bfloat16, and widening them adds no information. The sums are float32.
    """

    def __init__(self, weight: Tensor, products: ProductKernel) -> None:
        super().__init__(weight, products)
        (outputs, inputs), panel = weight.shape[-2:], products.panel
        stack = F.pad(weight.bfloat16(), (0, inputs % 2, 0, -outputs % panel))
        pairs = stack.view(-1, stack.shape[-2] // panel, panel, stack.shape[-1] // 2, 2)
        self._packed = pairs.transpose(2, 3).contiguous()
        self._factors = [in_pairs(matrix.data_ptr(), inputs, outputs) for matrix in self._packed]

    @staticmethod
    def loses_nothing(weight: Tensor) -> bool:
        chunks = weight.flatten(0, -2).split(CHECKED_ROWS)
        return all(torch.equal(rows.bfloat16().to(rows.dtype), rows) for rows in chunks)

    def factor(self, rows: int) -> bytes | None:
        quicker = rows < MANY_ROWS or self.products.takes_many or self.products.dtype == torch.bfloat16
        return self._factors[0] if quicker else None

    def grouped_product(self, x: Tensor, counts: list[int]) -> Tensor:
        """Each run of rows times its own matrix of the stack."""
        operand, y = self.products.operand(x), x.new_empty(len(x), self.weight.shape[-2])
        for rows, out, factor in zip(operand.split(counts), y.split(counts), self._factors, strict=True):
            if rows.shape[0]:
                self.products.sum(out, [term(rows, factor)])
        return y

    def grouped_input_gradient(self, dy: Tensor, counts: list[int]) -> Tensor:
        runs = zip(dy.split(counts), self.weight, strict=True)
        return torch.cat([KernelMatrix(matrix, self.products).input_gradient(rows) for rows, matrix in runs])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: KernelMatrix, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight)
        ctx.products = matrix.products
        return matrix.product(x, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (_, needs_x, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        dx = KernelMatrix(weight, ctx.products).input_gradient(dy) if needs_x else None
        d_weight = ctx.products.times(dy.T, x.contiguous(), weight.dtype) if needs_weight else None
        return None, dx, d_weight, dy.sum(0) if needs_bias else None


class FrozenGroupedLinear(torch.autograd.Function):
    """Experts' products over packed weights. It keeps nothing but the sizes of the groups."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stack: PackedMatrix, ends: Tensor) -> Tensor:
        ctx.stack, ctx.counts = stack, group_sizes(ends)
        return stack.grouped_product(x, ctx.counts)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.stack.grouped_input_gradient(dy, ctx.counts), None, None
