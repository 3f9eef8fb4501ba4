"""Reducers: each episode's count of trained tokens in, the weight of each of its tokens out.

They see the whole optimizer step at once. That is why no split into micro-batches or ranks can change the gradient.
"""

from torch import Tensor


def token_mean(lengths: Tensor) -> Tensor:
    return (1 / lengths.sum()).expand_as(lengths)


REDUCERS = {"token_mean": token_mean}
