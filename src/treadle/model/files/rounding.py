"""Rounds trained weights to the type of an export."""

import torch
from torch import Tensor

from treadle.errors import TreadleError
from treadle.model.files.checkpoint import ModelFiles


def rounded(name: str, weight: Tensor, dtype: torch.dtype, base: ModelFiles) -> Tensor:
    """A weight in `dtype`.

    What training left alone is written as the base has it, such as a router's bias in float32.
    """
    if not weight.is_floating_point():
        return weight
    if dtype == torch.float32:
        return weight.float()
    if weight.ndim == 1 and base.shapes.get(name) == weight.shape:
        before = base.tensor(name)
        if before.dtype == torch.float32 and torch.equal(before, weight):
            return weight
    narrow = weight.to(dtype)
    if dtype == torch.float16 and narrow.isinf().any():
        raise TreadleError(f"{name} has values that float16 cannot hold. Use --dtype bfloat16.")
    return narrow
