"""The card's state: what it has counted, what it holds, and which rules were broken."""

import threading
import traceback
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import _disable_current_modes

BLOCK = 512  # CUDA's allocator rounds up to it.


@dataclass
class Counts:
    launches: int = 0
    """What the host queued: operators, copies, Triton kernels, and one for each replay of a graph."""
    reads: int = 0
    """How often the host stopped for a result: `item`, `tolist`, `cpu`, `nonzero`, `synchronize` and the like."""
    waits: int = 0
    """The reads, and the blocking copies to the card, which also wait for all that is queued."""
    replays: int = 0
    replayed: int = 0
    """The operators and kernels that ran inside those replays."""
    graphs: list[Counter] = field(default_factory=list)
    """For each capture, its operators and kernels by name."""
    names: Counter = field(default_factory=Counter)
    """The launches by name, such as `aten.mm` or a kernel's."""


class _Thread(threading.local):
    device = 0
    checked = True
    graph = None
    """The graph that is being captured."""
    destination = None
    """Where new tensors go, during a transfer or a call with `device=`."""


thread = _Thread()


@contextmanager
def setting(name, value):
    before = getattr(thread, name)
    setattr(thread, name, value)
    try:
        yield
    finally:
        setattr(thread, name, before)


@contextmanager
def unchecked():
    """For the simulation's own work, in which torch is plain torch."""
    with setting("checked", False), _disable_current_modes():
        yield


class SimulatedCard:
    current = None
    """The one that is installed."""

    def __init__(self, model):
        self.model, self.faults = model, []
        self.allocated = self.peak = 0
        self.pinned = self.pinned_peak = 0
        """The bytes of the host's pinned blocks."""
        self.downloads = []
        """Copies to the host that were queued and not waited for, as pairs of destination and values."""
        self.timed = []
        """What Triton's autotuner has compiled and timed: a kernel's name, a configuration, and the tokens."""
        self._counts = []

    @contextmanager
    def counting(self):
        """Counts what every thread does from here on."""
        counts = Counts()
        self._counts = [*self._counts, counts]
        try:
            yield counts
        finally:
            self._counts = [each for each in self._counts if each is not counts]

    def take_faults(self):
        """The rules that were broken so far. They no longer fail the test."""
        faults, self.faults = self.faults, []
        return faults

    def fault(self, message, kind=RuntimeError):
        frames = [frame for frame in traceback.extract_stack() if "/src/treadle/" in frame.filename]
        places = [f"{frame.filename.rpartition('/src/treadle/')[2]}:{frame.lineno}" for frame in reversed(frames)]
        self.faults.append(" < ".join([message, *places[:3]]))
        raise kind(message)

    def launch(self, name):
        if thread.graph:
            thread.graph.names[name] += 1
            return
        for counts in self._counts:
            counts.launches += 1
            counts.names[name] += 1

    def captured(self, names):
        for counts in self._counts:
            counts.graphs.append(names)

    def replay(self, names):
        self.launch("graph")
        for counts in self._counts:
            counts.replays += 1
            counts.replayed += names.total()

    def wait(self, what, *, reads=True, downloads=None):
        """The host stops until the card has made the given downloads, or all that is queued."""
        if thread.graph:
            self.fault(f"{what}: operation not permitted when stream is capturing")
        for counts in self._counts:
            counts.waits += 1
            counts.reads += reads
        self.deliver(self.downloads if downloads is None else downloads)

    def deliver(self, downloads):
        if not downloads:
            return
        due = {id(download) for download in downloads}
        arriving = [download for download in self.downloads if id(download) in due]
        self.downloads = [download for download in self.downloads if id(download) not in due]
        with unchecked(), torch.inference_mode():
            for destination, values in arriving:
                destination.data.copy_(values)

    def allocate(self, storage):
        size = -(-storage.nbytes() // BLOCK) * BLOCK
        if self.allocated + size > self.model.memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self._hold(storage, "allocated", size)
        self.peak = max(self.peak, self.allocated)

    def pin(self, storage):
        """torch rounds each pinned block up to a power of two."""
        storage.pinned = True
        self._hold(storage, "pinned", 1 << max(storage.nbytes() - 1, 0).bit_length())
        self.pinned_peak = max(self.pinned_peak, self.pinned)

    def _hold(self, storage, total, size):
        setattr(self, total, getattr(self, total) + size)
        weakref.finalize(storage, lambda: setattr(self, total, getattr(self, total) - size))


def checking():
    """The card whose rules hold for the caller, if any."""
    return SimulatedCard.current if thread.checked else None
