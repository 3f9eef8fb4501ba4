"""Norm, rotation and activation with hand-written gradients, which keep only their inputs and make fewer passes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Elementwise:
    """The passes themselves, with no autograd. Compiled kernels replace them."""

    def rms_norm_forward(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return (x * _inverse_rms(x, eps)).mul_(weight)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
        y = x * cos
        for out, partner, factor in zip(y.chunk(2, -1), reversed(x.chunk(2, -1)), sin.chunk(2, -1), strict=True):
            out.addcmul_(partner, factor, value=direction)
        return y

    def swiglu_forward(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate).mul_(up)

    def swiglu_backward(self, dy: Tensor, gate_up: Tensor) -> Tensor:
        gradient = torch.empty_like(gate_up)
        (gate, up), (d_gate, d_up) = gate_up.chunk(2, -1), gradient.chunk(2, -1)
        torch.ops.aten.silu_backward.grad_input(torch.mul(dy, up, out=d_gate), gate, grad_input=d_gate)
        torch.ops.aten.silu.out(gate, out=d_up).mul_(dy)
        return gradient


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Elementwise, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return passes.rms_norm_forward(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        inverse = _inverse_rms(x, ctx.eps)
        d_weight = (dy * x * inverse).flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None
        scaled = dy * weight
        along_x = (scaled * x).mean(-1, keepdim=True).mul_(inverse.square())
        return None, scaled.addcmul_(x, along_x, value=-1).mul_(inverse), d_weight, None


class Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Elementwise, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.passes, ctx.rotation = passes, (cos, sin)
        return passes.rotate(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.passes.rotate(dy, *ctx.rotation, -1), None, None


class SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Elementwise, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        ctx.passes = passes
        return passes.swiglu_forward(gate_up)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.passes.swiglu_backward(dy, *ctx.saved_tensors)
