"""Norm, rotation and activation with hand-written gradients, which keep only their inputs and make fewer passes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.reference import Ops


class Elementwise(Ops):
    """Operators that are each a forward and a backward pass with no autograd, which compiled kernels replace."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return RmsNorm.apply(self, x, weight, eps) if torch.is_grad_enabled() else self.rms_norm_forward(x, weight, eps)

    def rope(self, x_THK: Tensor, cos_T1K: Tensor, sin_T1K: Tensor) -> Tensor:
        inputs = x_THK, cos_T1K, sin_T1K
        return Rotate.apply(self, *inputs) if torch.is_grad_enabled() else self.rotate(*inputs, 1)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return SwiGlu.apply(self, gate_up) if torch.is_grad_enabled() else self.swiglu_forward(gate_up)

    def rms_norm_forward(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return (x * _inverse_rms(x, eps)).mul_(weight)

    def rms_norm_backward(
        self, dy: Tensor, x: Tensor, weight: Tensor, eps: float, trains_weight: bool
    ) -> tuple[Tensor, Tensor | None]:
        inverse = _inverse_rms(x, eps)
        d_weight = (dy * x * inverse).flatten(0, -2).sum(0) if trains_weight else None
        scaled = dy * weight
        along_x = (scaled * x).mean(-1, keepdim=True).mul_(inverse.square())
        return scaled.addcmul_(x, along_x, value=-1).mul_(inverse), d_weight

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
        gate, up = gate_up.chunk(2, -1)
        d_gate, d_up = gradient.chunk(2, -1)
        torch.ops.aten.silu_backward.grad_input(torch.mul(dy, up, out=d_gate), gate, grad_input=d_gate)
        torch.ops.aten.silu.out(gate, out=d_up).mul_(dy)
        return gradient


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Elementwise, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.passes = passes
        ctx.eps = eps
        return passes.rms_norm_forward(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.passes.rms_norm_backward(dy, *ctx.saved_tensors, ctx.eps, ctx.needs_input_grad[2]), None


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Elementwise, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.passes = passes
        ctx.rotation = (cos, sin)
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
