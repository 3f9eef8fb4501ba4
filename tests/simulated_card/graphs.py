"""CUDA graphs. A capture records operators and kernels with the addresses of their tensors, and a replay runs those."""

import weakref
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_map

from simulated_card.card import SimulatedCard, setting, unchecked
from simulated_card.places import HOST, place_of, storage_of, tensors_in

NAN_BYTE = 0xFF


class Address:
    """Where a tensor lay. It does not keep the memory alive."""

    def __init__(self, tensor):
        storage = storage_of(tensor)
        self._storage, self._pointer = weakref.ref(storage), storage.data_ptr()
        self._dtype, self._layout = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        storage = self._storage()
        if storage is None or storage.data_ptr() != self._pointer:
            SimulatedCard.current.fault("a replayed graph reads memory that was freed or moved")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._layout)


class Graph:
    def __init__(self):
        self.names = Counter()
        self.pool = {}
        """The storages that were allocated during the capture."""
        self._calls, self._protected = [], {}

    def record(self, function, arguments, options, result):
        with unchecked():
            self._calls.append((function, tree_map(_recorded, (arguments, options, tensors_in([result])))))

    def protect(self, tensors):
        """A real capture runs nothing. This one has to, so it notes what these hold, to put that back."""
        for storage in map(storage_of, tensors):
            if storage is not None and id(storage) not in self.pool and id(storage) not in self._protected:
                with unchecked():
                    self._protected[id(storage)] = storage, storage.clone()

    def end_capture(self):
        with unchecked():
            for storage, before in self._protected.values():
                storage.copy_(before)
            self._protected = {}
            self._spoil_pool()

    def replay(self):
        SimulatedCard.current.replay(self.names)
        with unchecked(), torch.inference_mode():
            self._spoil_pool()
            for function, recorded in self._calls:
                arguments, options, outputs = tree_map(_found, recorded)
                results = tensors_in([function(*arguments, **options)])
                for output, result in zip(outputs, results, strict=False):
                    if output.data_ptr() != result.data_ptr():
                        output.copy_(result)

    def _spoil_pool(self):
        """Other graphs share the pool, so nothing lasts there."""
        for storage in self.pool.values():
            storage.fill_(NAN_BYTE)


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    try:
        with setting("graph", graph):
            yield
    finally:
        graph.end_capture()
    SimulatedCard.current.captured(graph.names)


def _recorded(value):
    """A host's scalar is passed by value."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.clone() if place_of(value) == HOST else Address(value)


def _found(value):
    return value.tensor() if isinstance(value, Address) else value
