"""Rounds trained weights to 16 bits, and says how much of what they learnt that costs."""

import torch
from torch import Tensor

from treadle.errors import TreadleError
from treadle.model.checkpoint import ModelFiles


class Rounding:
    def __init__(self, base: ModelFiles, dtype: torch.dtype) -> None:
        self._base, self._dtype = base, dtype
        self._error = self._update = 0.0

    def apply(self, name: str, weight: Tensor) -> Tensor:
        """What training left alone is written as the base has it, such as a router's bias in float32."""
        if self._dtype == torch.float32 or not weight.is_floating_point():
            return weight.float() if weight.is_floating_point() else weight
        rounded = weight.to(self._dtype)
        if self._dtype == torch.float16 and rounded.isinf().any():
            raise TreadleError(f"{name} has values that float16 cannot hold. Use --dtype bfloat16.")
        if self._base.shapes.get(name) == weight.shape and (before := self._base.tensor(name)).element_size() > 1:
            if before.dtype == torch.float32 and weight.ndim == 1 and torch.equal(before, weight):
                return weight
            self._error += float((weight - rounded).float().square().sum())
            self._update += float((weight - before).float().square().sum())
        return rounded

    @property
    def share(self) -> float:
        """How far rounding has moved the weights, over how far training did."""
        return (self._error / self._update) ** 0.5 if self._update else 0.0
