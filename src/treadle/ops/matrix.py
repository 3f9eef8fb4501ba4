"""A layer's weights, in whatever form they are stored. Another form, such as a quantised one, is a subclass."""

import torch.nn.functional as F
from torch import Tensor


class Matrix:
    """Dense weights: [outputs, inputs], or for a stack of experts [experts, outputs, inputs]."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`, for callers that need no gradient from autograd."""
        return F.linear(x, self.weight, bias)

    def input_gradient(self, dy: Tensor) -> Tensor:
        return dy @ self.weight
