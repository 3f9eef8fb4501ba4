"""RoPE's angles for one kind of attention layer."""

import torch

from treadle.model.families.architecture import Heads
from treadle.model.layers.parts import Batch
from treadle.ops import Ops, Rotation


class Rotary:
    """RoPE's cosines and sines for a batch's positions.

    A pair that stands still has a frequency of 0, so the kernels turn whole heads in every family.
    """

    def __init__(self, heads: Heads, device: torch.device) -> None:
        rope = heads.rope
        still = [0] * (heads.width // 2 - len(heads.rope.frequencies))

        def padded(values: tuple[float, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor | None:
            return torch.tensor([*values, *still], dtype=dtype, device=device) if values else None

        self._frequencies = torch.tensor([*rope.frequencies, *still], dtype=torch.float32, device=device)
        self._long = padded(rope.long_frequencies)
        self._axes = padded(rope.axes, torch.long)
        scales = [rope.scale] * len(rope.frequencies) + [1.0] * len(still)
        self._scales = None if rope.scale == 1 else torch.tensor(scales, device=device)

    def __call__(self, ops: Ops, batch: Batch, dtype: torch.dtype) -> Rotation:
        positions = batch.positions[:, None] if batch.positions.ndim == 1 else batch.positions[:, self._axes]
        frequencies = self._frequencies
        if batch.long is not None and self._long is not None:
            frequencies = torch.where(batch.long[:, None], self._long, frequencies)
        waves = ops.waves((positions * frequencies)[:, None])
        cos, sin = ((wave if self._scales is None else wave * self._scales).to(dtype) for wave in waves)
        return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
