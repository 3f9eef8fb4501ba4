"""The CPU operators of bit-exact mode. A token's results depend on its own sequence, and on nothing else.

The C kernels are like that already, so this only keeps every product and angle away from torch.
"""

import torch
from torch import Tensor

from treadle.ops.cpu.compiled import CompiledOps
from treadle.ops.cpu.kernels import address
from treadle.ops.cpu.matrices import KernelMatrix, PackedMatrix, kernel_form
from treadle.ops.matrix import Matrix
from treadle.ops.reference import Prelude, Updates, group_sizes


class ExactCpuOps(CompiledOps):
    name = "exact C"
    exact = True

    def linear(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None, updates: Updates, before: Prelude = None
    ) -> Tensor:
        if matrix.is_dense and not kernel_form(matrix):
            matrix = KernelMatrix(matrix.weight.contiguous(), self._products)
        return super().linear(x, matrix, bias, updates, before)

    def grouped_linear(self, x: Tensor, stack: Matrix, ends_E: Tensor) -> Tensor:
        if isinstance(stack, PackedMatrix):
            return super().grouped_linear(x, stack, ends_E)
        runs = zip(x.split(group_sizes(ends_E)), stack.weight, strict=True)
        return torch.cat([self.linear(rows, Matrix(weight), None, ()) for rows, weight in runs if len(rows)])

    def waves(self, angles: Tensor) -> tuple[Tensor, Tensor]:
        angles = angles.contiguous()
        cos = torch.empty_like(angles)
        sin = torch.empty_like(angles)
        self._c.call("waves", address(cos), address(sin), address(angles), angles.numel())
        return cos, sin
