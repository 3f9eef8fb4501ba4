"""Norm, rotation and activation, each in one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.ops.elementwise import Elementwise
from treadle.ops.layouts import Rotation

NORM_NUMBERS = 2048
NORM_TURNS = 8
SWIGLU_BLOCK = 1024


@triton.jit(do_not_specialize=["rows"])
def _rms_norm(X, Weight, Y, rows, eps, WIDTH: tl.constexpr, BLOCK_W: tl.constexpr, ROWS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    w = tl.arange(0, BLOCK_W)[None, :]
    there = (row < rows) & (w < WIDTH)
    x = tl.load(X + row * WIDTH + w, there, 0.0).to(tl.float32)
    normed = (x * tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]).to(Y.dtype.element_ty)  # As transformers rounds.
    tl.store(Y + row * WIDTH + w, normed.to(tl.float32) * tl.load(Weight + w, w < WIDTH, 0.0).to(tl.float32), there)


@triton.jit(do_not_specialize=["rows"])
def _rms_norm_gradients(
    DY, X, Weight, DX, DWeights, rows, eps,
    WIDTH: tl.constexpr, BLOCK_W: tl.constexpr, ROWS: tl.constexpr, TURNS: tl.constexpr,
):  # fmt: skip
    """RMSNorm's gradients. Each program writes its own part of the weight's gradient."""
    w = tl.arange(0, BLOCK_W)[None, :]
    weight = tl.load(Weight + w, w < WIDTH, 0.0).to(tl.float32)
    d_weight = tl.zeros([ROWS, BLOCK_W], tl.float32)
    for turn in range(TURNS):
        row = (tl.program_id(0).to(tl.int64) * TURNS + turn) * ROWS + tl.arange(0, ROWS)[:, None]
        there = (row < rows) & (w < WIDTH)
        x = tl.load(X + row * WIDTH + w, there, 0.0).to(tl.float32)
        dy = tl.load(DY + row * WIDTH + w, there, 0.0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
        normed = x * inverse
        scaled = dy * weight
        d_weight += dy * normed
        tl.store(
            DX + row * WIDTH + w, (scaled - normed * (tl.sum(scaled * normed, 1) / WIDTH)[:, None]) * inverse, there
        )
    tl.store(DWeights + tl.program_id(0).to(tl.int64) * WIDTH + w, tl.sum(d_weight, 0)[None, :], w < WIDTH)


@triton.jit
def _turn(X, Y, Cos, Sin, sign, heads, HALF: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_W: tl.constexpr):
    head = tl.arange(0, BLOCK_H)[:, None]
    w = tl.arange(0, BLOCK_W)[None, :]
    at = head * 2 * HALF + w
    there = (head < heads) & (w < HALF)
    cos = tl.load(Cos + w, w < HALF, 0.0).to(tl.float32)
    sin = tl.load(Sin + HALF + w, w < HALF, 0.0).to(tl.float32) * sign
    low = tl.load(X + at, there, 0.0).to(tl.float32)
    high = tl.load(X + at + HALF, there, 0.0).to(tl.float32)
    # Fused by hand, so that the compiler cannot round the sampler's and the learner's differently.
    tl.store(Y + at, tl.fma(low, tl.broadcast_to(cos, low.shape), -high * sin), there)
    tl.store(Y + at + HALF, tl.fma(high, tl.broadcast_to(cos, low.shape), low * sin), there)


@triton.jit
def _rope(
    X, Y, Cos, Sin, stride, sign, HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_W: tl.constexpr
):
    token = tl.program_id(0).to(tl.int64)
    angle = token * 2 * HALF
    _turn(X + token * stride, Y + angle * HEADS, Cos + angle, Sin + angle, sign, HEADS, HALF, BLOCK_H, BLOCK_W)


@triton.jit
def _rope_into_cache(
    Q, K, V, Out, Keys, Values, Shifts, Slots, Cos, Sin, q_stride, k_stride, v_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_W: tl.constexpr,
):  # fmt: skip
    """Rotates a token's queries and keys, and writes its keys and values to their slot.

    A token whose slot is negative writes nothing to the cache.
    """
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(Slots + token).to(tl.int64)
    angle = token * 2 * HALF
    Cos = Cos + angle
    Sin = Sin + angle
    place = slot * KV_HEADS * 2 * HALF
    _turn(Q + token * q_stride, Out + angle * HEADS, Cos, Sin, 1.0, HEADS, HALF, BLOCK_H, BLOCK_W)
    written = tl.where(slot >= 0, KV_HEADS, 0)
    Key = Keys + tl.multiple_of(tl.load(Shifts), 8) + place
    _turn(K + token * k_stride, Key, Cos, Sin, 1.0, written, HALF, BLOCK_G, BLOCK_W)
    at = tl.arange(0, BLOCK_G * 2 * BLOCK_W)
    there = at < written * 2 * HALF
    Value = Values + tl.multiple_of(tl.load(Shifts + 1), 8) + place
    tl.store(Value + at, tl.load(V + token * v_stride + at, there, 0.0), there)


@triton.jit
def _swiglu(GateUp, Y, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    w = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    Gate = GateUp + row * 2 * WIDTH + w
    gate = tl.load(Gate, w < WIDTH, 0.0).to(tl.float32)
    up = tl.load(Gate + WIDTH, w < WIDTH, 0.0).to(tl.float32)
    tl.store(Y + row * WIDTH + w, gate * tl.sigmoid(gate) * up, w < WIDTH)


@triton.jit
def _swiglu_gradients(DY, GateUp, Gradient, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    w = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = row * 2 * WIDTH + w
    gate = tl.load(GateUp + at, w < WIDTH, 0.0).to(tl.float32)
    up = tl.load(GateUp + at + WIDTH, w < WIDTH, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    scaled = tl.load(DY + row * WIDTH + w, w < WIDTH, 0.0).to(tl.float32) * sigmoid
    tl.store(Gradient + at, scaled * up * (1 + gate * (1 - sigmoid)), w < WIDTH)
    tl.store(Gradient + at + WIDTH, scaled * gate, w < WIDTH)


class FusedElementwise(Elementwise):
    """Norm, rotation and activation in Triton."""

    def rms_norm_forward(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y = x.new_empty(x.shape)
        rows, *shape = _norm_shape(x)
        _rms_norm[(triton.cdiv(rows, shape[-1]),)](x.contiguous(), weight, y, rows, eps, *shape, num_warps=_warps(x))
        return y

    def rms_norm_backward(
        self, dy: Tensor, x: Tensor, weight: Tensor, eps: float, trains_weight: bool
    ) -> tuple[Tensor, Tensor | None]:
        dx = x.new_empty(x.shape)
        rows, *shape = _norm_shape(x)
        parts = x.new_empty(triton.cdiv(rows, shape[-1] * NORM_TURNS), len(weight), dtype=torch.float32)
        tensors = dy.contiguous(), x.contiguous(), weight, dx, parts
        _rms_norm_gradients[(len(parts),)](*tensors, rows, eps, *shape, NORM_TURNS, num_warps=_warps(x))
        return dx, parts.sum(0).to(weight.dtype) if trains_weight else None

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
        x = _dense_tokens(x)
        y = x.new_empty(x.shape)
        heads = x.shape[1]
        half = x.shape[2] // 2
        blocks = map(triton.next_power_of_2, (heads, half))
        _rope[(len(x),)](x, y, cos, sin, x.stride(0), float(direction), heads, half, *blocks)
        return y

    def swiglu_forward(self, gate_up: Tensor) -> Tensor:
        width = gate_up.shape[1] // 2
        y = gate_up.new_empty(len(gate_up), width)
        _swiglu[len(y), triton.cdiv(width, SWIGLU_BLOCK)](gate_up.contiguous(), y, width, SWIGLU_BLOCK)
        return y

    def swiglu_backward(self, dy: Tensor, gate_up: Tensor) -> Tensor:
        gradient = gate_up.new_empty(gate_up.shape)
        rows, width = dy.shape
        tensors = dy.contiguous(), gate_up.contiguous(), gradient
        _swiglu_gradients[rows, triton.cdiv(width, SWIGLU_BLOCK)](*tensors, width, SWIGLU_BLOCK)
        return gradient


def rope_into_cache(
    q: Tensor, k: Tensor, v: Tensor, rotation: Rotation, keys: Tensor, values: Tensor, shifts: Tensor, slots: Tensor
) -> Tensor:
    inputs = [_dense_tokens(x) for x in (q, k, v)]
    out = q.new_empty(q.shape)
    sizes = q.shape[1], k.shape[1], q.shape[2] // 2
    strides = (x.stride(0) for x in inputs)
    blocks = map(triton.next_power_of_2, sizes)
    _rope_into_cache[(len(q),)](*inputs, out, keys, values, shifts, slots, *rotation, *strides, *sizes, *blocks)
    return out


def _dense_tokens(x_THK: Tensor) -> Tensor:
    """The tensor with each token contiguous. A slice of a fused projection will do as it is."""
    return x_THK if x_THK[0].is_contiguous() else x_THK.contiguous()


def _norm_shape(x: Tensor) -> tuple[int, int, int, int]:
    width = x.shape[-1]
    padded = triton.next_power_of_2(width)
    return x.numel() // width, width, padded, max(NORM_NUMBERS // padded, 1)


def _warps(x: Tensor) -> int:
    if x.shape[-1] <= NORM_NUMBERS:
        return 4
    return 8 if x.shape[-1] <= 2 * NORM_NUMBERS else 16
