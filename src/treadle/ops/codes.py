"""Weights as small codes. One form holds every published kind, so one set of kernels serves them all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

WIDENED = 2**25
"""The most numbers that are ever turned back into floats at once."""
GROUP = 64


@dataclass(frozen=True, kw_only=True, eq=False)
class Codes:
    """Quantised weights.

    A weight is `(table[code] - zero) * scale`, with a zero and a scale for each group of a row's inputs.
    """

    codes: Tensor
    """Bytes, [rows, inputs * bits / 8]. Of two codes in a byte, the low one comes first."""
    scales: Tensor
    """bfloat16 or float32, [rows, groups]."""
    zeros: Tensor | None
    table: Tensor
    counts: bool
    """Whether the table is just 0, 1, 2 and so on."""

    @classmethod
    def of(cls, codes: Tensor, scales: Tensor, zeros: Tensor | None, table: Tensor) -> "Codes":
        """Packs codes that are given one to a byte."""
        narrow = scales.bfloat16()
        packed = codes[:, ::2] | codes[:, 1::2] << 4 if len(table) == 16 else codes
        return cls(
            codes=packed.contiguous(),
            scales=(narrow if torch.equal(narrow.float(), scales.float()) else scales.float()).contiguous(),
            zeros=None if zeros is None else zeros.to(torch.uint8).contiguous(),
            table=table.float(),
            counts=table.tolist() == list(range(len(table))),
        )

    @classmethod
    def rounding(cls, weight: Tensor, bits: int) -> "Codes":
        """Quantises by rounding to the nearest of even steps across each group's range, which takes in 0."""
        top = 2**bits - 1
        parts = []
        for rows in weight.split(max(1, WIDENED // weight.shape[1])):
            groups = rows.float().unflatten(1, (-1, math.gcd(weight.shape[1], GROUP)))
            low = groups.amin(-1).clamp(max=0)
            high = groups.amax(-1).clamp(min=0)
            # Rounded up, so that the steps still span the range.
            scales = ((high - low) / top * (1 + 2**-8)).clamp(min=1e-30).bfloat16().float()
            zeros = (-low / scales).round()
            codes = (groups / scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, top).flatten(1)
            parts.append(cls.of(codes.to(torch.uint8), scales, zeros, torch.arange(top + 1, device=weight.device)))
        return cls.joined(parts)

    @staticmethod
    def joined(parts: Sequence["Codes"]) -> "Codes":
        if len(parts) == 1:
            return parts[0]
        zeros = [part.zeros for part in parts if part.zeros is not None]
        codes = torch.cat([part.codes for part in parts])
        scales = torch.cat([part.scales for part in parts])
        return replace(parts[0], codes=codes, scales=scales, zeros=torch.cat(zeros) if zeros else None)

    @property
    def bits(self) -> int:
        return len(self.table).bit_length() - 1

    @property
    def inputs(self) -> int:
        return self.codes.shape[1] * 8 // self.bits

    @property
    def group(self) -> int:
        return self.inputs // self.scales.shape[1]

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes + (0 if self.zeros is None else self.zeros.nbytes)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> "Codes":
        zeros = None if self.zeros is None else self.zeros[rows]
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], zeros=zeros)

    def is_like(self, other: "Codes") -> bool:
        alike = self.group == other.group and (self.zeros is None) == (other.zeros is None)
        return alike and self.bits == other.bits and torch.equal(self.table.nan_to_num(), other.table.nan_to_num())

    def to(self, device: torch.device) -> "Codes":
        codes, scales, table = (each.to(device) for each in (self.codes, self.scales, self.table))
        zeros = None if self.zeros is None else self.zeros.to(device)
        return replace(self, codes=codes, scales=scales, table=table, zeros=zeros)

    def chunks(self) -> list[slice]:
        rows = max(1, WIDENED // self.inputs)
        return [slice(start, start + rows) for start in range(0, len(self), rows)]

    def widened(self, dtype: torch.dtype) -> Tensor:
        """The weights, dequantised."""
        codes = torch.stack([self.codes & 15, self.codes >> 4], -1) if self.bits == 4 else self.codes
        values = (codes.float() if self.counts else self.table[codes.int()]).view(len(self), -1, self.group)
        if self.zeros is not None:
            values = values - self.zeros[..., None]
        return (values * self.scales[..., None]).flatten(1).to(dtype)
