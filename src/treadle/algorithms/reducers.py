"""Reducers: each episode's count of trained tokens in, the weight of each of its tokens out.

They see the whole optimizer step at once. That is why no split into micro-batches or ranks can change the gradient.
"""

from collections.abc import Callable

import torch
from torch import Tensor

REDUCER_ARGUMENTS = ("lengths", "max_tokens", "config")


def token_mean(lengths: Tensor) -> Tensor:
    return (1 / lengths.sum()).expand_as(lengths)


def sequence_mean(lengths: Tensor) -> Tensor:
    return 1 / (len(lengths) * lengths)


def constant(lengths: Tensor, max_tokens: int) -> Tensor:
    return torch.full_like(lengths, 1 / (len(lengths) * max_tokens))


REDUCERS: dict[str, Callable[..., Tensor]] = {
    "token_mean": token_mean,
    "sequence_mean": sequence_mean,
    "constant": constant,
}
