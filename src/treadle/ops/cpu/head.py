"""Log-probs under a frozen output head, in two matrix products where recomputing the logits takes three.

The gradient of a log-prob with respect to its hidden state is `W[target] - p @ W`: one vector a token, which the
forward pass can work out while it has the probabilities.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from treadle.ops.matrix import HeadRows

# Rows x vocabulary of one tile. It fits in cache, and the head's weights are read once for many rows.
TILE_ROWS = 2048
TILE_TOKENS = 1024


class FrozenHead(torch.autograd.Function):
    """Each target's log-prob and each row's entropy, under an output head that takes no gradient."""

    @staticmethod
    def forward(ctx: Any, weight: HeadRows, hidden: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        # A running softmax: `expected`, `total` and `moment` are sums of exp(logit - peak), rescaled as the peak rises.
        expected = torch.zeros(hidden.shape) if ctx.needs_input_grad[1] else None
        chosen, total, moment = (torch.zeros_like(scale) for _ in range(3))
        peak = torch.full_like(scale, torch.finfo(scale.dtype).min / 2)
        spare = scale.new_empty(len(hidden) * min(len(weight), TILE_TOKENS))
        for start, rows, logits in _logit_tiles(weight, hidden, scale):
            chosen = _chosen(chosen, logits, targets - start)
            previous = peak
            peak = torch.maximum(peak, logits.amax(-1))
            decay = (previous - peak).exp()
            weights = torch.exp(logits.sub_(peak[:, None]), out=spare[: logits.numel()].view_as(logits))
            moment = decay * moment + decay * (previous - peak) * total + logits.mul_(weights).sum(-1)
            total = decay * total + weights.sum(-1)
            if expected is not None:
                expected.mul_(decay[:, None]).add_(weights.to(rows.dtype) @ rows)
        log_total = total.log()
        entropy = log_total - moment / total
        mean_row = None if expected is None else expected.div_(total[:, None])
        FrozenHead.keep(ctx, weight, hidden, targets, scale, mean_row, peak + log_total, entropy)
        return chosen - peak - log_total, entropy

    @staticmethod
    def keep(ctx: Any, weight: HeadRows, *tensors: Tensor | None) -> None:
        ctx.weight = weight
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        weight = ctx.weight
        hidden, targets, scale, mean_row, log_sum, entropy = ctx.saved_tensors
        d_hidden = torch.zeros_like(mean_row)
        if d_logprobs is not None:
            d_hidden += (weight[targets] - mean_row) * (d_logprobs * scale)[:, None]
        if d_entropy is not None:  # Only a loss with an entropy term pays for the logits again.
            for _, rows, logits in _logit_tiles(weight, hidden, scale):
                logprobs = logits.sub_(log_sum[:, None])
                d_logits = logprobs.exp().mul_(logprobs.add_(entropy[:, None]))
                d_hidden -= (d_logits.to(rows.dtype) @ rows) * (d_entropy * scale)[:, None]
        return None, d_hidden.to(hidden.dtype), None, None


def _chosen(earlier: Tensor, logits: Tensor, places: Tensor) -> Tensor:
    """Each target's logit, if it lies in this tile.

    Taken from the same product as the sum, so that their rounding cancels however low the temperature.
    """
    return torch.where(places >= 0, logits.gather(-1, places.clamp(0, logits.shape[1] - 1)[:, None])[:, 0], earlier)


def _logit_tiles(weight: HeadRows, hidden: Tensor, scale: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    buffer = hidden.new_empty(len(hidden) * min(len(weight), TILE_TOKENS))
    for start in range(0, len(weight), TILE_TOKENS):
        rows = weight[start : start + TILE_TOKENS]
        logits = torch.mm(hidden, rows.T, out=buffer[: len(hidden) * len(rows)].view(len(hidden), -1))
        wide = logits.float()
        if hidden.dtype == torch.bfloat16:  # A second product gives what rounding took, which is 0.06 of a logit of 20.
            wide += logits.addmm_(hidden, rows.T, beta=-1)
        yield start, rows, wide.mul_(scale[:, None])
