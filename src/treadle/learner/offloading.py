"""Keeps what a pass saves for its backward pass in the host's pinned memory."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from treadle.runtime.device import is_card

BLOCK_BYTES = 2**24
"""torch rounds a pinned block up to a power of two, and keeps it for another of that size. So a tensor is cut into
blocks of this size, which waste little and serve passes of any length."""


@dataclass(frozen=True)
class Offloaded:
    """A tensor's copy in the host's memory."""

    blocks: list[Tensor]
    shape: torch.Size
    device: torch.device


def offloading() -> saved_tensors_hooks:
    """A context in which autograd saves a card's tensors on the host. No copy makes the host wait."""
    return saved_tensors_hooks(_offload, _restore)


def pinned_bytes(size: int) -> int:
    """The most of the host's memory that a tensor of `size` bytes takes."""
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES


def _offload(tensor: Tensor) -> Tensor | Offloaded:
    if not is_card(tensor.device):
        return tensor.detach()
    blocks = []
    for part in tensor.detach().reshape(-1).split(BLOCK_BYTES // tensor.itemsize):
        block = torch.empty(len(part), dtype=part.dtype, pin_memory=part.is_cuda)
        blocks.append(block.copy_(part, non_blocking=True))
    return Offloaded(blocks, tensor.shape, tensor.device)


def _restore(saved: Tensor | Offloaded) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    tensor = torch.empty(saved.shape, dtype=saved.blocks[0].dtype, device=saved.device)
    parts = tensor.view(-1).split([len(block) for block in saved.blocks])
    for part, block in zip(parts, saved.blocks, strict=True):
        part.copy_(block, non_blocking=True)
    return tensor
