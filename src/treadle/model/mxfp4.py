"""MXFP4, in which gpt-oss's experts are published: numbers of four bits, with a power of two for every 32."""

import torch
from torch import Tensor

_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
EXPONENT_BIAS = 127


def unpack_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """[experts, outputs, inputs / 32, 16] bytes as [experts, outputs, inputs]. bfloat16 holds each number exactly."""
    values = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)], dtype=torch.bfloat16)
    by_byte = torch.cartesian_prod(values, values).flip(1)  # The low four bits come first.
    unpacked = values.new_empty(*scales.shape, 2 * blocks.shape[-1])
    for out, own, exponents in zip(unpacked, blocks, scales, strict=True):
        out.copy_(by_byte[own.int()].flatten(-2) * torch.exp2(exponents.float() - EXPONENT_BIAS)[..., None])
    return unpacked.flatten(-2)
