"""Gates and short convolutions as kernels, with gradients that keep only their inputs."""

from typing import Any

import torch
from torch import Tensor

from treadle.ops.gating import Gating
from treadle.ops.reference import Ops


class GateKernels(Ops):
    """A base for operators that have kernels for gates and short convolutions."""

    def gated(self, gate_TD: Tensor, up_TD: Tensor, gating: Gating) -> Tensor:
        inputs = _dense_rows(gate_TD), _dense_rows(up_TD), gating
        return _Gated.apply(self, *inputs) if torch.is_grad_enabled() else self.gated_forward(*inputs)

    def convolve(self, x_SC: Tensor, taps_TW: Tensor, weight_CW: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        inputs = x_SC.contiguous(), taps_TW.contiguous(), weight_CW.contiguous(), bias, silu
        return _Convolve.apply(self, *inputs) if torch.is_grad_enabled() else self.convolve_forward(*inputs)

    def gated_forward(self, gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
        raise NotImplementedError

    def gated_backward(self, dy: Tensor, gate: Tensor, up: Tensor, gating: Gating) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def convolve_forward(self, x: Tensor, taps: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        raise NotImplementedError


def _dense_rows(x_TD: Tensor) -> Tensor:
    return x_TD if x_TD.stride(1) == 1 else x_TD.contiguous()


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: GateKernels, gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.kernels = kernels
        ctx.gating = gating
        return kernels.gated_forward(gate, up, gating)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.kernels.gated_backward(dy.contiguous(), *ctx.saved_tensors, ctx.gating), None


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: GateKernels, *inputs: Any) -> Tensor:
        ctx.save_for_backward(*inputs[:4])
        ctx.kernels = kernels
        ctx.silu = inputs[4]
        return kernels.convolve_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, taps, weight, bias = ctx.saved_tensors
        if ctx.silu:
            dy = torch.ops.aten.silu_backward(dy, ctx.kernels.convolve_forward(x, taps, weight, bias, False))
        dx = torch.zeros_like(x, dtype=torch.float32)  # A row at a fork gathers from every branch.
        for rows, column in zip(taps.T, weight.float().T.contiguous(), strict=True):
            dx.index_add_(0, rows, dy * column)
        trains_weight, trains_bias = ctx.needs_input_grad[3:5]
        d_weight = torch.stack([(dy * x[rows]).sum(0) for rows in taps.T], 1) if trains_weight else None
        return None, dx.to(x.dtype), None, d_weight, dy.sum(0) if trains_bias else None, None
