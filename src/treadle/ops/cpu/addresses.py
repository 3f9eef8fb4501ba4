"""Tensors as the C kernels take them."""

import torch
from torch import Tensor


def address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    if tensor is None:
        return 0
    if tensor.dtype is not dtype:  # A kernel would read and write past the end of anything narrower.
        raise TypeError(f"This kernel takes {dtype}, not {tensor.dtype}")
    return tensor.data_ptr()
