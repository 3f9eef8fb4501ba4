"""The CPU operators of bit-exact mode. A token's results depend on its own sequence, and on nothing else.

Decoding, prefill and training share every forward kernel. Gradients need only repeat, so they may use BLAS.
"""

from typing import Any

import torch
from torch import Tensor

from treadle.ops.cpu.addresses import address
from treadle.ops.cpu.compiled import CompiledOps
from treadle.ops.cpu.head import FrozenHead
from treadle.ops.cpu.matrices import KernelMatrix
from treadle.ops.drawing import choose_tokens
from treadle.ops.matrix import Matrix
from treadle.ops.reference import Prelude, Updates, group_sizes

HEAD_ROWS = 96


class ExactCpuOps(CompiledOps):
    name = "exact C"
    exact = True

    def matrix(self, weight: Tensor, *, constant: bool = False) -> Matrix:
        takes = self._products.takes_many and weight.ndim == 2 and weight.is_contiguous()
        return KernelMatrix(weight, self._products) if takes else Matrix(weight)

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._products.times(x, weight.contiguous().T, x.dtype)

    def linear(
        self, x: Tensor, matrix: Matrix, bias: Tensor | None, updates: Updates, before: Prelude = None
    ) -> Tensor:
        x, weight = before(x) if before else x, matrix.weight
        if torch.is_grad_enabled():
            factors = [factor for _, lora in updates for factor in (lora.a, *lora.b)]
            return _Linear.apply(self, (matrix, updates), x, weight, bias, *factors)
        y = self.product(x, weight) if matrix.is_dense else matrix.product(x, None)
        y = y if bias is None else y.add_(bias)
        self.add_updates(y, x, updates)
        return y

    def grouped_linear(self, x: Tensor, stack: Matrix, ends_E: Tensor) -> Tensor:
        runs = zip(x.split(group_sizes(ends_E)), stack.weight, strict=True)
        return torch.cat([self.linear(rows, Matrix(weight), None, ()) for rows, weight in runs if len(rows)])

    def waves(self, angles: Tensor) -> tuple[Tensor, Tensor]:
        angles, cos, sin = angles.contiguous(), angles.new_empty(angles.shape), angles.new_empty(angles.shape)
        self._c.waves(address(cos), address(sin), address(angles), angles.numel())
        return cos, sin

    def draw(self, logits_TV: Tensor, scale_T: Tensor, how_T: Tensor, randomness_T2: Tensor) -> tuple[Tensor, Tensor]:
        scaled = logits_TV * scale_T[:, None]  # torch's softmax goes row by row, and its `exp` does not.
        tokens, _ = choose_tokens(scaled.softmax(-1), how_T, randomness_T2)
        return tokens, scaled.log_softmax(-1).gather(-1, tokens[:, None])[:, 0]

    def frozen_head(self, weight_VD: Tensor, hidden_TD: Tensor, targets_T: Tensor, scale_T: Tensor) -> Any:
        return _FrozenHead.apply(weight_VD, hidden_TD, targets_T, scale_T, self)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ops: ExactCpuOps, layer: Any, x: Tensor, weight: Tensor, *bias_and_factors: Any) -> Any:
        ctx.save_for_backward(x)
        ctx.matrix, ctx.updates = layer
        return ops.linear(x, ctx.matrix, bias_and_factors[0], ctx.updates)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (needs_x, needs_weight, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad[2:5]
        dx, d_factors = ctx.matrix.input_gradient(dy) if needs_x else None, []
        for rows, lora in ctx.updates:
            dy_parts = [dy[rows, columns] for columns in lora.columns]
            low = (x[rows] @ lora.a.T).mul_(lora.scale).split(lora.rank, -1)
            d_low = torch.cat([part @ b for part, b in zip(dy_parts, lora.b, strict=True)], -1).mul_(lora.scale)
            d_factors += [d_low.T @ x[rows], *((own.T @ part).T for own, part in zip(low, dy_parts, strict=True))]
            if dx is not None:
                dx[rows].addmm_(d_low, lora.a)
        return None, None, dx, dy.T @ x if needs_weight else None, dy.sum(0) if needs_bias else None, *d_factors


class _FrozenHead(FrozenHead):
    """It takes whole rows of logits, as the sampler does."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, hidden: Tensor, targets: Tensor, scale: Tensor, *ops: Any) -> Any:
        chosen, log_sum, entropy = (torch.empty_like(scale) for _ in range(3))
        mean_row = torch.empty_like(hidden) if ctx.needs_input_grad[1] else None
        for rows in (slice(first, first + HEAD_ROWS) for first in range(0, len(hidden), HEAD_ROWS)):
            logits, own = ops[0].product(hidden[rows], weight).mul_(scale[rows, None]), targets[rows, None]
            logprobs = logits.log_softmax(-1)
            chosen[rows] = logprobs.gather(-1, own)[:, 0]
            log_sum[rows] = logits.gather(-1, own)[:, 0] - chosen[rows]
            probabilities = torch.exp(logprobs, out=logits)
            entropy[rows] = -logprobs.mul_(probabilities).sum(-1)
            if mean_row is not None:
                torch.mm(probabilities, weight, out=mean_row[rows])
        ctx.save_for_backward(weight, hidden, targets, scale, mean_row, log_sum, entropy)
        ctx.set_materialize_grads(False)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        return *FrozenHead.backward(ctx, d_logprobs, d_entropy), None
