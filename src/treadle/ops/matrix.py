"""A layer's weights, in whatever form they are stored. Another form, such as a quantised one, is a subclass."""

from typing import Protocol

import torch.nn.functional as F
from torch import Tensor


class HeadRows(Protocol):
    """A frozen output head, from which dense rows are taken a few at a time. A tensor is one."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice | Tensor, /) -> Tensor: ...


class Matrix:
    """Dense weights: [outputs, inputs], or for a stack of experts [experts, outputs, inputs]."""

    is_dense = True
    """Otherwise `weight` has only a shape, and just the methods here can multiply."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, self.weight, bias)

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`linear`, for callers that need no gradient from autograd."""
        return F.linear(x, self.weight, bias)

    def unrounded_product(self, x: Tensor) -> Tensor:
        """The product in float32, if this form of the weights can give its sums before they are rounded."""
        return self.product(x, None)

    def input_gradient(self, dy: Tensor) -> Tensor:
        return dy @ self.weight
