"""A frozen linear layer and its trainable LoRA update as one sum of products, in each pass."""

from typing import Any

import torch
from torch import Tensor

from treadle.ops.cpu.matrices import KernelMatrix
from treadle.ops.cpu.products import Factors, Term, UpdateFactors
from treadle.ops.frozen_lora import FrozenLayer


class FusedLoraLinear(torch.autograd.Function):
    """A frozen layer's product and its LoRA update, by the C kernel.

    Like `frozen_lora_linear`, it keeps `source` instead of `x`. The factors' gradients are never rounded.
    """

    @staticmethod
    def forward(ctx: Any, layer: FrozenLayer, x: Tensor, source: Tensor, *factors: Tensor) -> Tensor:
        matrix, bias, lora, _ = layer
        assert isinstance(matrix, KernelMatrix)
        products = matrix.products
        operand = products.operand(x)
        (update,) = products.low_rank_terms(operand, [(slice(None), UpdateFactors(products, lora))])
        ctx.save_for_backward(source, update.x, *factors)
        ctx.layer = layer
        return products.sum(x.new_empty(len(x), len(matrix.weight)), [Term(operand, matrix.forward), update], bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        source, low, *factors = ctx.saved_tensors
        matrix, _, lora, before = ctx.layer
        products = matrix.products
        a, *b = (factor.to(dy.dtype).contiguous() for factor in factors)
        dy = dy.contiguous()
        dy_operand = products.operand(dy)

        parts = enumerate(zip(b, lora.columns, strict=True))
        ups = [products.factor(own, first=columns.start, left=part * lora.rank) for part, (own, columns) in parts]
        d_low = products.sum(torch.empty(low.shape), [Term(dy_operand, Factors(*ups))])
        d_low = products.operand(d_low.mul_(lora.scale))

        terms = [
            Term(own, Factors(products.factor(dy[:, columns], left=columns.start)))
            for own, columns in zip(low.T.contiguous().split(lora.rank), lora.columns, strict=True)
        ]
        d_b = products.sum(torch.empty(lora.rank, dy.shape[1]), terms).mul_(lora.scale)

        x = before(source) if before else source
        d_a = products.times(d_low.T, products.factor(x.contiguous()), torch.float32)

        dx = None
        if ctx.needs_input_grad[1]:
            terms = [Term(dy_operand, matrix.backward), Term(d_low, Factors(products.factor(a)))]
            dx = products.sum(dy.new_empty(len(dy), a.shape[1]), terms)
        return None, dx, None, d_a, *(d_b[:, columns].T for columns in lora.columns)
