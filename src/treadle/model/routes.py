"""Replays and records which experts a batch's tokens use."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from treadle.model.architecture import Architecture


@dataclass(frozen=True)
class RouteCounts:
    """Sums over the (token, layer) pairs of a batch."""

    pairs: int
    replayed: int
    changed: int
    load: np.ndarray
    """Tokens for each expert: [layers with experts, experts]."""


class Router:
    """A batch's `route`. It goes by layer and not by a cursor, so a recomputed layer gets the same experts."""

    def __init__(self, arch: Architecture, device: torch.device, replay: np.ndarray | None) -> None:
        self._arch = arch
        self._own: dict[int, Tensor] = {}
        self._used: dict[int, Tensor] = {}
        self._replay: tuple[Tensor, Tensor] | None = None
        if replay is not None:
            ordered = np.sort(replay, -1)
            # A real route names top_k different experts. So zeros are filler, unless top_k is 1.
            real = (ordered[..., 0] >= 0) & (np.diff(ordered, axis=-1) > 0).all(-1)
            self._replay = torch.from_numpy(replay).to(device), torch.from_numpy(real).to(device)

    def __call__(self, layer: int, own_TK: Tensor) -> Tensor:
        self._own[layer] = self._used[layer] = own_TK
        if self._replay is not None:
            routes, real = self._replay
            self._used[layer] = torch.where(real[:, layer, None], routes[:, layer], own_TK)
        return self._used[layer]

    def used(self) -> Tensor:
        filler = torch.zeros_like(next(iter(self._used.values())))
        return torch.stack([self._used.get(layer, filler) for layer in range(self._arch.layers)], 1)

    def counts(self) -> RouteCounts:
        layers = list(self._used)
        changed = (self._own[layer].sort().values != self._used[layer].sort().values for layer in layers)
        return RouteCounts(
            pairs=sum(map(len, self._used.values())),
            replayed=int(self._replay[1][:, layers].sum()) if self._replay else 0,
            changed=sum(int(differs.any(-1).sum()) for differs in changed),
            load=np.array(
                [used.flatten().bincount(minlength=self._arch.experts).tolist() for used in self._used.values()]
            ),
        )


def routing_metrics(counts: Sequence[RouteCounts]) -> dict[str, float]:
    replayed, load = sum(each.replayed for each in counts), np.sum([each.load for each in counts], 0)
    return {
        "moe/replayed": replayed / sum(each.pairs for each in counts),
        "moe/would_differ": sum(each.changed for each in counts) / max(replayed, 1),
        "moe/max_load": float((load.max(-1) / load.mean(-1)).mean()),
        "moe/idle_experts": float((load == 0).mean()),
    }
