"""The forms of weights that a CPU multiplies quickest."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.codes import Codes
from treadle.ops.cpu.products import PAIRS, Factor, Factors, ProductKernel, Term
from treadle.ops.matrix import Matrix
from treadle.ops.quantized import QuantizedMatrix
from treadle.ops.reference import group_sizes

FEW_ROWS = range(3, 129)
MANY_ROWS = 256
ROW_MULTIPLE = 8
CHECKED_ROWS = 1024


class CpuMatrix(Matrix):
    """Dense weights for torch's BLAS, with the quicker order of operands for few rows."""

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        rows = len(x)
        if rows not in FEW_ROWS:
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

    @property
    def forward(self) -> Factors:
        """What inputs are multiplied by."""
        return Factors(self.products.transposed(self.weight))

    @property
    def backward(self) -> Factors:
        """What the outputs' gradient is multiplied by."""
        return Factors(self.products.factor(self.weight))

    def takes(self, rows: int) -> bool:
        """Whether the kernel is quicker than torch for so many rows."""
        return self.products.takes_many or rows < MANY_ROWS

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return _Linear.apply(self, x, self.weight, bias)

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not self.takes(len(x)):
            return super().product(x, bias)
        return self._times(x, self.forward, x.new_empty(len(x), len(self.weight)), bias)

    def unrounded_product(self, x: Tensor) -> Tensor:
        return self._times(x, self.forward, torch.empty(len(x), len(self.weight)))

    def input_gradient(self, dy: Tensor) -> Tensor:
        if not self.products.takes_many:
            return super().input_gradient(dy)
        return self._times(dy, self.backward, dy.new_empty(len(dy), self.weight.shape[1]))

    def _times(self, x: Tensor, factors: Factors, y: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.products.sum(y, [Term(self.products.operand(x), factors)], bias)


class PackedMatrix(KernelMatrix):
    """Frozen weights with a second copy in bfloat16, in the order that `products.c` reads.

    Decoding reads every weight for a few rows' worth of arithmetic, so memory sets its pace. Checkpoints are nearly
    always bfloat16, and widening them adds no information. The sums are float32.
    """

    def __init__(self, weight: Tensor, products: ProductKernel) -> None:
        super().__init__(weight, products)
        outputs, inputs = weight.shape[-2:]
        panel = products.kernels.panel
        stack = F.pad(weight.bfloat16(), (0, inputs % 2, 0, -outputs % panel))
        pairs = stack.view(-1, stack.shape[-2] // panel, panel, stack.shape[-1] // 2, 2)
        packed = pairs.transpose(2, 3).contiguous()
        self._stack = [Factors(Factor(each.data_ptr(), PAIRS, 0, 0, inputs, 0, outputs, each)) for each in packed]

    @staticmethod
    def loses_nothing(weight: Tensor) -> bool:
        chunks = weight.flatten(0, -2).split(CHECKED_ROWS)
        return all(torch.equal(rows.bfloat16().to(rows.dtype), rows) for rows in chunks)

    @property
    def forward(self) -> Factors:
        return self._stack[0]

    def grouped_product(self, x: Tensor, counts: list[int]) -> Tensor:
        """Each run of rows times its own matrix of the stack."""
        operand = self.products.operand(x)
        y = x.new_empty(len(x), self.weight.shape[-2])
        for rows, out, factors in zip(operand.split(counts), y.split(counts), self._stack, strict=True):
            if rows.shape[0]:
                self.products.sum(out, [Term(rows, factors)])
        return y

    def grouped_input_gradient(self, dy: Tensor, counts: list[int]) -> Tensor:
        runs = zip(dy.split(counts), self.weight, strict=True)
        return torch.cat([KernelMatrix(matrix, self.products).input_gradient(rows) for rows, matrix in runs])


class CodedMatrix(KernelMatrix):
    """A `QuantizedMatrix` as `products.c` reads it: codes become numbers only as they are packed."""

    is_dense = False

    def __init__(self, weight: Tensor, parts: Sequence[Codes | Tensor], products: ProductKernel) -> None:
        super().__init__(weight, products)
        starts = list(zip(parts, accumulate(map(len, parts), initial=0), strict=False))
        self._forward = Factors(*(products.transposed(part, left=start) for part, start in starts))
        self._backward = Factors(*(products.factor(part, first=start) for part, start in starts))

    @property
    def forward(self) -> Factors:
        return self._forward

    @property
    def backward(self) -> Factors:
        return self._backward


def kernel_form(matrix: Matrix) -> KernelMatrix | None:
    own = matrix.fused if isinstance(matrix, QuantizedMatrix) else matrix
    return own if isinstance(own, KernelMatrix) else None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: KernelMatrix, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight)
        ctx.matrix = matrix
        return matrix.product(x, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        _, needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        products = ctx.matrix.products
        matrix = KernelMatrix(weight, products) if ctx.matrix.is_dense else ctx.matrix
        dx = matrix.input_gradient(dy) if needs_x else None
        d_weight = products.times(dy.T, products.factor(x.contiguous()), weight.dtype) if needs_weight else None
        return None, dx, d_weight, dy.sum(0) if needs_bias else None


class FrozenGroupedLinear(torch.autograd.Function):
    """Experts' products over packed weights. It keeps nothing but the sizes of the groups."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stack: PackedMatrix, ends: Tensor) -> Tensor:
        ctx.stack = stack
        ctx.counts = group_sizes(ends)
        return stack.grouped_product(x, ctx.counts)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.stack.grouped_input_gradient(dy, ctx.counts), None, None
