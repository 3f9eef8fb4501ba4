"""The forms of weights that a CPU multiplies quickest."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.matrix import Matrix
from treadle.ops.reference import group_sizes

FEW_ROWS = range(3, 129)
MANY_ROWS = 256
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
    """Frozen bfloat16 weights, packed once for a processor that multiplies them itself."""

    def __init__(self, weight: Tensor, library: Any) -> None:
        super().__init__(weight)
        self._c = library

    @cached_property
    def _packed(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight.detach())

    @cached_property
    def _panels(self) -> "PackedMatrix":
        return PackedMatrix(self.weight, self._c)

    def unrounded_product(self, x: Tensor) -> Tensor:
        return self._panels.unrounded_product(x)

    @cached_property
    def _transposed(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.weight.detach().T.contiguous())

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), self._packed, bias, "none", [], "")

    def input_gradient(self, dy: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(dy.contiguous(), self._transposed, None, "none", [], "")


class PackedMatrix(Matrix):
    """Frozen weights with a second copy in bfloat16, in the order that `products.c` reads.

    Decoding reads every weight for a few rows' worth of arithmetic, so memory sets its pace. Checkpoints are nearly
    always bfloat16, and widening them adds no information. The kernel widens them in registers, and sums in float32.
    """

    def __init__(self, weight: Tensor, library: Any) -> None:
        super().__init__(weight)
        self._c, self._panel, self._takes_many = library, library.panel_columns(), library.outruns_blas()
        self._narrow = weight.dtype == torch.bfloat16  # torch's own product would be emulated, and far slower.
        self._outputs, self._inputs = weight.shape[-2:]
        self._padded = self._outputs + -self._outputs % self._panel
        stack = F.pad(weight.bfloat16(), (0, 0, 0, self._padded - self._outputs))
        self._packed = (
            stack.view(-1, self._padded // self._panel, 2, self._panel // 2, self._inputs)
            .permute(0, 1, 4, 3, 2)
            .contiguous()
        )
        self._addresses = [matrix.data_ptr() for matrix in self._packed]

    @staticmethod
    def loses_nothing(weight: Tensor) -> bool:
        chunks = weight.flatten(0, -2).split(CHECKED_ROWS)
        return all(torch.equal(rows.bfloat16().to(rows.dtype), rows) for rows in chunks)

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if len(x) >= MANY_ROWS and not (self._takes_many or self._narrow):
            return super().product(x, bias)
        y = self.grouped_product(x, [len(x)])
        return y if bias is None else y.add_(bias)

    def unrounded_product(self, x: Tensor) -> Tensor:
        return self.grouped_product(x.float(), [len(x)])

    def input_gradient(self, dy: Tensor) -> Tensor:
        return self.grouped_input_gradient(dy, [len(dy)])

    def grouped_product(self, x: Tensor, counts: list[int]) -> Tensor:
        """Each run of rows times its own matrix of the stack."""
        y = self._multiply(x, self._addresses, True, counts, self._padded)
        return (y if self._padded == self._outputs else y[:, : self._outputs].contiguous()).to(x.dtype)

    def grouped_input_gradient(self, dy: Tensor, counts: list[int]) -> Tensor:
        """Float32 weights already lie as this product reads them."""
        stack = self.weight.view(-1, self._outputs, self._inputs)
        if self._inputs % self._panel or self._narrow or not self._takes_many:
            dx = torch.empty(len(dy), self._inputs)
            for rows, matrix, out in zip(dy.float().split(counts), stack, dx.split(counts), strict=True):
                torch.mm(rows, matrix.float(), out=out)
            return dx.to(dy.dtype)
        return self._multiply(dy, [matrix.data_ptr() for matrix in stack], False, counts, self._inputs)

    def _multiply(self, x: Tensor, weights: list[int], halves: bool, counts: list[int], columns: int) -> Tensor:
        x, (rows, depth), done = x.float().contiguous(), x.shape, 0
        y, threads = x.new_empty(rows, columns), torch.get_num_threads()
        for count, own in zip(counts, weights, strict=True):
            if count:
                places = y.data_ptr() + 4 * done * columns, x.data_ptr() + 4 * done * depth
                self._c.product(*places, own, halves, count, columns, depth, threads)
                done += count
        return y


class FrozenGroupedLinear(torch.autograd.Function):
    """Experts' products over packed weights. It keeps nothing but the sizes of the groups."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stack: PackedMatrix, ends: Tensor) -> Tensor:
        ctx.stack, ctx.counts = stack, group_sizes(ends)
        return stack.grouped_product(x, ctx.counts)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.stack.grouped_input_gradient(dy, ctx.counts), None, None
