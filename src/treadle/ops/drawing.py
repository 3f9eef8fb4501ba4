"""Draws a token from weights by inverse CDF in two levels: a block, and then a token in it.

There is no long running sum, so it is quick, and rounding noise has a few hundred boundaries to push a draw across
rather than the whole vocabulary's.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.runtime.device import upload

BLOCK = 256
# In place of a target, these ask for a token to be chosen.
SAMPLE = -1
GREEDY = -2


def place_randomness(randomness: np.ndarray, device: torch.device) -> Tensor:
    return upload(randomness, torch.device("cpu") if device.type == "mps" else device)


def choose_tokens(weights_TV: Tensor, how_T: Tensor, randomness_T2: Tensor) -> tuple[Tensor, Tensor]:
    """Samples a token for each row, or takes its greedy one. Also returns each row's total weight."""
    vocab = weights_TV.shape[1]
    blocks = (F.pad(weights_TV, (0, -vocab % BLOCK)) if vocab % BLOCK else weights_TV).unflatten(-1, (-1, BLOCK))
    block_weights = blocks.sum(-1)
    block = _invert_cdf(block_weights, randomness_T2[:, 0])
    within = _invert_cdf(blocks[torch.arange(len(blocks), device=blocks.device), block], randomness_T2[:, 1])
    tokens = (block * BLOCK + within).clamp_(max=vocab - 1)
    if weights_TV.is_cpu:
        tokens[how_T == GREEDY] = weights_TV[how_T == GREEDY].argmax(-1)
    else:  # Picking out the greedy rows would wait for the device.
        tokens = torch.where(how_T == GREEDY, weights_TV.argmax(-1), tokens)
    return tokens, block_weights.sum(-1)


def _invert_cdf(weights: Tensor, u: Tensor) -> Tensor:
    """The index at which each row's running sum passes the share `u` of its total.

    The sums are made where `u` lies, which is the host for a device that has no float64.
    """
    cumulative = weights.to(u.device).double().cumsum(-1)
    return (cumulative <= u[:, None] * cumulative[:, -1:]).sum(-1).clamp_(max=weights.shape[1] - 1).to(weights.device)
