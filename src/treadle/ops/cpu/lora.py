"""A frozen linear layer and its trainable LoRA update as one sum of products, in each pass."""

from typing import Any

import torch
from torch import Tensor

from treadle.ops.cpu.matrices import KernelMatrix
from treadle.ops.cpu.products import UpdateFactors, term
from treadle.ops.frozen_lora import FrozenLayer


class FusedLoraLinear(torch.autograd.Function):
    """Like `frozen_lora_linear`, it keeps `source` instead of `x`. The factors' gradients are never rounded."""

    @staticmethod
    def forward(ctx: Any, layer: FrozenLayer, x: Tensor, source: Tensor, *factors: Tensor) -> Tensor:
        matrix, bias, lora, _ = layer
        assert isinstance(matrix, KernelMatrix)
        products, update, operand = matrix.products, UpdateFactors(matrix.products, lora), matrix.products.operand(x)
        low, terms = products.low_rank_terms(operand, [(slice(None), update)])
        ctx.save_for_backward(source, low, *factors)
        ctx.layer, base = layer, matrix.factor(len(x))
        assert base is not None
        return products.sum(x.new_empty(len(x), len(matrix.weight)), [term(operand, base), *terms], bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (source, low, *factors), (matrix, _, lora, before) = ctx.saved_tensors, ctx.layer
        products, rank, dy = matrix.products, lora.rank, dy.contiguous()
        (a, *b), pull = (factor.to(dy.dtype).contiguous() for factor in factors), products.operand(dy)
        ups = [products.factor(own, part * rank) for part, own in enumerate(b)]
        terms = [term(pull, up, first=columns.start) for up, columns in zip(ups, lora.columns, strict=True)]
        d_low = products.operand(products.sum(torch.empty(low.shape), terms).mul_(lora.scale))
        by_part = low.T.contiguous().split(rank)
        terms = [term(own, products.factor(dy[:, c], c.start)) for own, c in zip(by_part, lora.columns, strict=True)]
        d_b = products.sum(torch.empty(rank, dy.shape[1]), terms).mul_(lora.scale)
        d_a, dx = products.times(d_low.T, (before(source) if before else source).contiguous(), torch.float32), None
        if ctx.needs_input_grad[1]:
            terms = [term(pull, products.factor(matrix.weight)), term(d_low, products.factor(a))]
            dx = products.sum(dy.new_empty(len(dy), a.shape[1]), terms)
        return None, dx, None, d_a, *(d_b[:, columns].T for columns in lora.columns)
