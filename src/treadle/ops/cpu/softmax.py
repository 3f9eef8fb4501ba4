"""Draws and log-probs through `softmax.c`, where the two agree to the bit."""

from typing import Any

import torch
from torch import Tensor

from treadle.ops.cpu.head import FrozenHead
from treadle.ops.cpu.kernels import Kernels, address
from treadle.ops.cpu.products import Factors, ProductKernel, Term
from treadle.ops.matrix import HeadRows

SLAB = 1024
_FIELDS = range(7)
"""Those of a `Softmax` in C."""
LOGPROB, ENTROPY, LOG_SUM, _CHOSEN, _PEAK, TOTAL, _MOMENT = _FIELDS


def draw_tokens(
    kernels: Kernels, logits_TV: Tensor, scale_T: Tensor, how_T: Tensor, randomness_T2: Tensor
) -> tuple[Tensor, Tensor]:
    logits = _in_rows(logits_TV.float())
    scale = scale_T.contiguous()
    how = how_T.long().contiguous()
    randomness = randomness_T2.contiguous()
    tokens = torch.empty_like(how)
    logprobs = torch.empty_like(scale)
    inputs = address(logits), address(scale), how.data_ptr(), address(randomness, torch.float64)
    kernels.call("draw", tokens.data_ptr(), address(logprobs), *inputs, *logits.shape, logits.stride(0))
    return tokens, logprobs


class RunningSoftmax:
    """A softmax for each row, which takes in its logits from left to right."""

    def __init__(self, kernels: Kernels, targets_T: Tensor, scale_T: Tensor) -> None:
        self._kernels = kernels
        self._targets = targets_T.long().contiguous()
        self._scale = scale_T.contiguous()
        self._state = torch.empty(len(scale_T), len(_FIELDS))
        self._taken = 0

    def take(self, logits: Tensor, weights: Tensor | None = None, sums: Tensor | None = None) -> None:
        """Takes in the next logits. With `weights`, it writes each exp(logit - peak) there, and rescales `sums`."""
        outputs = address(self._state), address(weights, self._kernels.operand_dtype), address(sums)
        inputs = address(logits), address(self._scale), self._targets.data_ptr()
        width = 0 if sums is None else sums.shape[1]
        self._kernels.call("score", *outputs, *inputs, *logits.shape, logits.stride(0), self._taken, width)
        self._taken += logits.shape[1]

    def __getitem__(self, field: int) -> Tensor:
        return self._state[:, field].clone()


class KernelScore(torch.autograd.Function):
    """`Ops.score`, for float32 logits."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, logits: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        softmax = RunningSoftmax(kernels, targets, scale)
        softmax.take(_in_rows(logits))
        entropy = softmax[ENTROPY]
        ctx.save_for_backward(logits, targets, scale, entropy)
        ctx.set_materialize_grads(False)
        return softmax[LOGPROB], entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        logits, targets, scale, entropy = ctx.saved_tensors
        scaled = logits * scale[:, None]
        d_target = (torch.zeros_like(scale) if d_logprobs is None else d_logprobs * scale)[:, None]
        slopes = -d_target
        if d_entropy is not None:
            slopes = slopes - scaled.log_softmax(-1).add_(entropy[:, None]).mul_((d_entropy * scale)[:, None])
        return None, scaled.softmax(-1).mul_(slopes).scatter_add_(-1, targets[:, None], d_target), None, None


class KernelHead(FrozenHead):
    """`FrozenHead`, with its forward pass in C."""

    @staticmethod
    def forward(ctx: Any, weight: HeadRows, hidden: Tensor, targets: Tensor, scale: Tensor, *kernel: Any) -> Any:
        products: ProductKernel = kernel[0]
        x = products.operand(hidden)
        softmax = RunningSoftmax(products.kernels, targets, scale)
        expected = torch.zeros(hidden.shape) if ctx.needs_input_grad[1] else None
        for start in range(0, len(weight), SLAB):
            rows = weight[start : start + SLAB]
            logits = products.times(x, products.transposed(rows), torch.float32)
            if expected is None:
                softmax.take(logits)
                continue
            weights = logits if x.dtype is logits.dtype else x.new_empty(logits.shape)
            softmax.take(logits, weights, expected)
            products.sum(expected, [Term(weights, Factors(products.factor(rows)))], adds=True)
        mean_row = None if expected is None else expected.div_(softmax[TOTAL][:, None])
        entropy = softmax[ENTROPY]
        FrozenHead.keep(ctx, weight, hidden, targets, scale, mean_row, softmax[LOG_SUM], entropy)
        return softmax[LOGPROB], entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        return *FrozenHead.backward(ctx, d_logprobs, d_entropy), None


def _in_rows(logits: Tensor) -> Tensor:
    return logits if logits.stride(1) == 1 else logits.contiguous()
