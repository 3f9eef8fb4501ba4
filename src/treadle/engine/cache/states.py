"""The memory behind the recurrent layers' states: one slot for each running sequence, and one for each snapshot."""

import math

import torch
import torch.nn.functional as F

from treadle.model.decoder import Decoder
from treadle.model.layers.parts import RecurrentState
from treadle.runtime.device import upload

GROWTH = 1.5
BLANK = -1
"""As the source of a copy, the state before any token."""


class StateStore:
    def __init__(self, decoder: Decoder) -> None:
        self.anchor = torch.empty(1, device=decoder.device)
        self._shapes = {at: s.shapes for at, s in enumerate(decoder.states) if isinstance(s, RecurrentState)}
        self.slot_bytes = sum(math.prod(shape) for own in self._shapes.values() for shape in own) * self.anchor.itemsize
        self.shifts = self.anchor.new_zeros(decoder.arch.layers, 2, dtype=torch.int64)
        """Where each layer's states lie now, from `anchor`."""
        self.slots = self._last_size = self.size = 0
        self._copies: dict[int, int] = {}
        self.release()

    def copy(self, source: int, target: int) -> None:
        """Queues a copy of the source as it is now. `finish_copies` makes it."""
        self._copies[target] = self._copies.get(source, source)

    def finish_copies(self) -> None:
        copies, self._copies = self._copies, {}
        if not copies:
            return
        self._reserve(max(copies) + 1)
        moves = [(target, source) for target, source in copies.items() if source not in (BLANK, target)]
        blanks = [target for target, source in copies.items() if source == BLANK]
        targets, sources = upload(moves, self.anchor.device, torch.long).view(-1, 2).T
        cleared = upload(blanks, self.anchor.device, torch.long)
        for states in (each for own in self.layers.values() for each in own):
            if moves:
                states.index_copy_(0, targets, states.index_select(0, sources))
            if blanks:
                states.index_fill_(0, cleared, 0)

    def release(self) -> None:
        self.layers = {at: [self.anchor.new_empty(0, *shape) for shape in own] for at, own in self._shapes.items()}
        self._copies = {}
        self._last_size = self.size or self._last_size
        self.size = 0

    def _reserve(self, slots: int) -> None:
        if slots <= self.size:
            return
        wanted = self._last_size if slots <= self._last_size else int(slots * GROWTH)
        size = max(min(wanted, self.slots), slots)
        places = torch.zeros_like(self.shifts, device="cpu")
        for layer, own in self.layers.items():
            for at, states in enumerate(own):
                own[at] = F.pad(states, (0, 0) * (states.ndim - 1) + (0, size - len(states)))
                places[layer, at] = (own[at].data_ptr() - self.anchor.data_ptr()) // self.anchor.itemsize
        self.shifts.copy_(upload(places, self.anchor.device))
        self.size = size
