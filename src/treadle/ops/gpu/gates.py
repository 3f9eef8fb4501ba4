"""Gates and short convolutions, each in one pass over memory."""

import triton
import triton.language as tl
from torch import Tensor

from treadle.ops.gate_kernels import GateKernels
from treadle.ops.gating import Gating

BLOCK = 1024


@triton.jit
def _gated(
    Y, DUp, DY, Gate, Up, gate_stride, up_stride, slope, cubic, times, limit, shift,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A gated activation, or with `DY` its two gradients."""
    row = tl.program_id(0).to(tl.int64)
    w = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(Gate + row * gate_stride + w, w < WIDTH, 0.0).to(tl.float32)
    up = tl.load(Up + row * up_stride + w, w < WIDTH, 0.0).to(tl.float32)
    g = tl.where(gate > limit, limit, gate)
    u = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    sigmoid = tl.sigmoid(g * (slope + cubic * g * g))
    factor = tl.where(times > 0, g, 1.0)
    if DY is None:
        tl.store(Y + row * WIDTH + w, sigmoid * factor * (u + shift), w < WIDTH)
    else:
        scaled = tl.load(DY + row * WIDTH + w, w < WIDTH, 0.0).to(tl.float32) * sigmoid
        rise = times + factor * (1 - sigmoid) * (slope + 3 * cubic * g * g)
        tl.store(Y + row * WIDTH + w, tl.where(g == gate, scaled * (u + shift) * rise, 0.0), w < WIDTH)
        tl.store(DUp + row * WIDTH + w, tl.where(u == up, scaled * factor, 0.0), w < WIDTH)


@triton.jit
def _convolve(
    Y, X, Taps, Weight, Bias, WIDTH: tl.constexpr, TAPS: tl.constexpr, SILU: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    w = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y = tl.zeros([BLOCK], tl.float32)
    if Bias is not None:
        y += tl.load(Bias + w, w < WIDTH, 0.0).to(tl.float32)
    for tap in tl.static_range(TAPS):
        x = tl.load(X + tl.load(Taps + row * TAPS + tap) * WIDTH + w, w < WIDTH, 0.0).to(tl.float32)
        y = tl.fma(x, tl.load(Weight + w * TAPS + tap, w < WIDTH, 0.0).to(tl.float32), y)
    tl.store(Y + row * WIDTH + w, y * tl.sigmoid(y) if SILU else y, w < WIDTH)


class FusedGates(GateKernels):
    """Gates and short convolutions in Triton."""

    def gated_forward(self, gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
        return _launch_gated(None, None, gate, up, gating)

    def gated_backward(self, dy: Tensor, gate: Tensor, up: Tensor, gating: Gating) -> tuple[Tensor, Tensor]:
        d_up = up.new_empty(up.shape)
        return _launch_gated(d_up, dy, gate, up, gating), d_up

    def convolve_forward(self, x: Tensor, taps: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        width = x.shape[1]
        y = x.new_empty(len(taps), width)
        _convolve[len(y), triton.cdiv(width, BLOCK)](y, x, taps, weight, bias, width, taps.shape[1], silu, BLOCK)
        return y


def _launch_gated(d_up: Tensor | None, dy: Tensor | None, gate: Tensor, up: Tensor, gating: Gating) -> Tensor:
    y = up.new_empty(up.shape)
    rows, width = up.shape
    numbers = gate.stride(0), up.stride(0), *map(float, gating)
    _gated[rows, triton.cdiv(width, BLOCK)](y, d_up, dy, gate, up, *numbers, width, BLOCK)
    return y
