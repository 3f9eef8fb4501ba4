"""Log-probs under a frozen output head, in two matrix products where recomputing the logits takes three.

The gradient of a log-prob with respect to its hidden state is `W[target] - p @ W`: one vector a token, which the
forward pass can work out while it has the probabilities. The same product gives the entropy.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from treadle.ops.reference import head_tile_rows


def frozen_head_logprobs(
    weight_VD: Tensor, hidden_TD: Tensor, targets_T: Tensor, scale_T: Tensor
) -> tuple[Tensor, Tensor]:
    return _FrozenHead.apply(hidden_TD, weight_VD, targets_T, scale_T)


class _FrozenHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        logprobs, entropy = scale.new_empty(len(hidden)), scale.new_empty(len(hidden))
        expected = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        for rows, logits in _logit_tiles(hidden, weight, scale):
            peak = logits.amax(-1)
            chosen = logits.sub_(peak[:, None]).gather(-1, targets[rows, None])[:, 0]
            unnormalised = logits.exp_() if expected is not None else logits.exp()
            total = unnormalised.sum(-1)
            logprobs[rows] = chosen - total.log()
            if expected is None:
                mean_logit = logits.mul_(unnormalised).sum(-1) / total
            else:
                expected[rows] = (unnormalised.to(weight.dtype) @ weight) / total[:, None]
                mean_logit = (expected[rows].float() * hidden[rows]).sum(-1) * scale[rows] - peak
            entropy[rows] = (total.log() - mean_logit).clamp_(min=0)
        ctx.save_for_backward(hidden, weight, targets, scale, expected)
        ctx.set_materialize_grads(False)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, scale, expected = ctx.saved_tensors
        d_hidden = torch.zeros_like(hidden)
        if d_logprobs is not None:
            d_hidden += (weight[targets] - expected) * (d_logprobs * scale)[:, None]
        if d_entropy is not None:  # Only a loss with an entropy term pays for the logits again.
            for rows, logits in _logit_tiles(hidden, weight, scale):
                logprobs = logits.log_softmax(-1)
                terms = logprobs.exp() * logprobs
                d_logits = logprobs.exp_().mul_(terms.sum(-1, keepdim=True)).sub_(terms)
                d_hidden[rows] += (d_logits.to(weight.dtype) @ weight) * (d_entropy * scale)[rows, None]
        return d_hidden, None, None, None


def _logit_tiles(hidden: Tensor, weight: Tensor, scale: Tensor) -> Iterator[tuple[slice, Tensor]]:
    size = head_tile_rows(len(weight), hidden.device)
    buffer = hidden.new_empty(min(size, len(hidden)), len(weight))
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(hidden[rows])])
        yield rows, logits.float().mul_(scale[rows, None])
