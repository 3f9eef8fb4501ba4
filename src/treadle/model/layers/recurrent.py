"""Mixers that keep a state of one size, however long the sequence. Where that state comes from is up to the batch."""

import torch
from torch import Tensor, nn

from treadle.model.families.architecture import Architecture
from treadle.model.layers.parts import Context, Mixed, Named, Norm, Projection, RecurrentState, fused
from treadle.ops import DeltaInputs, Ops, Prelude
from treadle.ops.gating import SILU


class ShortConvolution(nn.Module):
    """LFM2's mixer: a gate, a short causal convolution, and another gate."""

    def __init__(self, arch: Architecture, ops: Ops, layer: int) -> None:
        super().__init__()
        self.ops = ops
        self.layer = layer
        self.state = RecurrentState(((arch.taps - 1, arch.width),))
        name = arch.names.layer(layer, "conv")
        bias = arch.convolution_bias
        self.taps = Named(f"{name}.conv.weight", arch.width, 1, arch.taps)
        self.bias = Named(f"{name}.conv.bias", arch.width) if bias else None
        self.inner = Projection(ops, arch.width, {f"{name}.in_proj": 3 * arch.width}, bias)
        self.out = Projection(ops, arch.width, {f"{name}.out_proj": arch.width}, bias)

    def forward(self, x_TD: Tensor, norm: Prelude, context: Context) -> Mixed:
        batch = context.batch
        assert batch.recurrence is not None
        before, after, x_TD = self.inner(x_TD, batch.adapters, norm).chunk(3, -1)
        window = batch.recurrence.window(self.layer, before * x_TD)
        bias = self.bias.weight if self.bias else None
        return self.out(after * self.ops.convolve(*window, self.taps.weight[:, 0], bias, False), batch.adapters), None


class GatedDelta(nn.Module):
    """Qwen3.5's Gated DeltaNet: a short convolution, the gated delta rule, and a gated norm."""

    INPUTS: tuple[str, ...] = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")

    def __init__(self, arch: Architecture, ops: Ops, layer: int) -> None:
        super().__init__()
        self.ops = ops
        self.layer = layer
        self.sizes = arch.delta
        name = arch.names.layer(layer, "linear_attn")
        _, heads, depth, width = arch.delta
        self.state = RecurrentState(((arch.taps - 1, arch.channels), (heads, depth, width)))
        self.widths = [arch.channels, heads * width, heads, heads]
        self.inner = Projection(ops, arch.width, fused(name, self.INPUTS, self._input_widths()))
        self.taps = Named(f"{name}.conv1d.weight", arch.channels, 1, arch.taps)
        self.step_bias = Named(f"{name}.dt_bias", heads)
        self.log_rate = Named(f"{name}.A_log", heads)
        self.norm = Norm(ops, f"{name}.norm", width, arch.norm_eps)
        self.out = Projection(ops, heads * width, {f"{name}.out_proj": arch.width})

    def forward(self, x_TD: Tensor, norm: Prelude, context: Context) -> Mixed:
        ops = self.ops
        batch = context.batch
        key_heads, heads, depth, width = self.sizes
        assert batch.recurrence is not None
        qkv, gate, strength, step = self._split(self.inner(x_TD, batch.adapters, norm))
        if torch.is_grad_enabled():  # As views, they would keep the whole projection alive until the backward pass.
            gate = gate.clone()
            strength = strength.clone()
        qkv = ops.convolve(*batch.recurrence.window(self.layer, qkv), self.taps.weight[:, 0], None, True)
        q, k, v = qkv.split([key_heads * depth, key_heads * depth, heads * width], -1)
        log_decay = ops.log_sigmoid(-(step.float() + self.step_bias.weight)) * self.log_rate.weight.float().exp()
        by_head = q.unflatten(1, (key_heads, -1)), k.unflatten(1, (key_heads, -1)), v.unflatten(1, (heads, -1))
        read = batch.recurrence.delta(self.layer, DeltaInputs(*by_head, log_decay, ops.sigmoid(strength.float())))
        return self.out(ops.gated(gate, self.norm(read).flatten(1), SILU), batch.adapters), None

    def _input_widths(self) -> list[int]:
        return self.widths

    def _split(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return inputs.split(self.widths, -1)


class GroupedDelta(GatedDelta):
    """Qwen3-Next's Gated DeltaNet, whose projections give all that belongs to one key head together."""

    INPUTS = ("in_proj_qkvz", "in_proj_ba")

    def _input_widths(self) -> list[int]:
        return [sum(self.widths[:2]), sum(self.widths[2:])]

    def _split(self, inputs: Tensor) -> tuple[Tensor, ...]:
        key_heads, heads, depth, width = self.sizes
        vectors, numbers = (part.unflatten(1, (key_heads, -1)) for part in inputs.split(self._input_widths(), -1))
        parts = *vectors.split([depth, depth, *[heads // key_heads * width] * 2], -1), *numbers.chunk(2, -1)
        q, k, v, *rest = (part.flatten(1) for part in parts)
        return torch.cat([q, k, v], -1), *rest
