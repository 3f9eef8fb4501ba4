"""Copies of adapters that never move, so that a CUDA graph outlives each update and serves any mix of adapters."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from treadle.ops import LowRank
from treadle.runtime.device import upload

MOST_ADAPTERS = 8
MOST_SLOTS = 16

Adapter = Mapping[str, LowRank]


class AdapterSlot:
    """Holds any adapter of one shape. It is applied to every row, and its gate is 0 at those that are not its own."""

    def __init__(self, like: Adapter, rows: int, device: torch.device) -> None:
        self.shape, self.gate = _shape(like), torch.zeros(rows, 1, device=device)
        self._own = {
            name: replace(lora, a=torch.empty_like(lora.a), b=tuple(map(torch.empty_like, lora.b)))
            for name, lora in like.items()
        }
        self.source: Adapter | None = None
        self.finite = False

    def take(self, adapter: Adapter) -> None:
        if adapter is not self.source:
            factors = _factors(self._own)
            torch._foreach_copy_(factors, _factors(adapter))
            self.finite = bool(torch.nn.utils.get_total_norm(factors, torch.inf).isfinite())
            self.source = adapter

    @property
    def scale(self) -> float:
        assert self.source is not None
        return next(iter(self.source.values())).scale

    def updates(self, rows: int, scale: float | None) -> Adapter:
        """The slot as an adapter, gated by row. With a `scale`, every row takes the update."""
        if scale is not None:
            return {name: replace(lora, scale=scale) for name, lora in self._own.items()}
        return {name: replace(lora, gate=self.gate[:rows]) for name, lora in self._own.items()}


class AdapterSlots:
    """The LoRA slots that the graphs read."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self._rows, self._device = rows, device
        self._slots: list[AdapterSlot] = []

    def load(self, adapters: Mapping[str, Adapter], of_row: Sequence[str | None]) -> list[AdapterSlot] | None:
        """The slots that now hold the adapters. None if one is not finite, since a gate of 0 would not hide that."""
        taken: list[AdapterSlot] = []
        # In a fixed order, and into the first that fits, so that the same mix of shapes finds its graph again.
        for name, adapter in sorted(adapters.items()):
            shape = _shape(adapter)
            slot = next((slot for slot in self._slots if slot.shape == shape and slot not in taken), None)
            if slot is None:
                slot = AdapterSlot(adapter, self._rows, self._device)
                self._slots = [*self._slots[1 - MOST_SLOTS :], slot]
            slot.take(adapter)
            if not slot.finite:
                return None
            gates = [slot.scale if own == name else 0.0 for own in of_row]
            slot.gate[: len(of_row), 0] = upload(gates, self._device)
            taken.append(slot)
        return sorted(taken, key=id)


def _shape(adapter: Adapter) -> list[object]:
    return [(name, lora.a.shape, lora.columns) for name, lora in adapter.items()]


def _factors(adapter: Adapter) -> list[Tensor]:
    return [factor for lora in adapter.values() for factor in (lora.a, *lora.b)]
