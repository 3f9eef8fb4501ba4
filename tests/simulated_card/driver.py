"""`torch.cuda`, for a machine with two cards of one model. They share one count of memory."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from simulated_card.card import SimulatedCard, setting, thread
from simulated_card.graphs import Graph, capture
from simulated_card.places import place_named

CARDS_IN_MACHINE = 2


class Stream:
    """All streams are one, so none has to wait for another."""

    cuda_stream = 0

    def __init__(self, device="cuda"):
        self.device = torch.device("cuda", place_named(device))

    def synchronize(self):
        SimulatedCard.current.wait("synchronize")

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass


class Event:
    def __init__(self, **options):
        self._downloads = []

    def record(self, stream=None):
        self._downloads = list(SimulatedCard.current.downloads)

    def synchronize(self):
        SimulatedCard.current.wait("synchronize", downloads=self._downloads)


def install(patch, card):
    model = card.model
    major, minor = divmod(int(model.arch.removeprefix("sm_")), 10)
    properties = SimpleNamespace(
        name=model.name,
        major=major,
        minor=minor,
        total_memory=model.memory,
        multi_processor_count=model.multiprocessors,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=model.shared_memory,
    )
    functions = {
        "is_available": _asked_by_treadle,
        "device_count": lambda: CARDS_IN_MACHINE,
        "current_device": lambda: thread.device,
        "set_device": lambda device: setattr(thread, "device", place_named(device)),
        "device": lambda device: setting("device", place_named(device)),
        "get_device_properties": lambda device=None: properties,
        "get_device_capability": lambda device=None: (major, minor),
        "get_device_name": lambda device=None: model.name,
        "is_bf16_supported": lambda including_emulation=True: major >= 8,
        "mem_get_info": lambda device=None: (model.memory - card.allocated, model.memory),
        "memory_allocated": lambda device=None: card.allocated,
        "memory_reserved": lambda device=None: card.allocated,
        "max_memory_allocated": lambda device=None: card.peak,
        "reset_peak_memory_stats": lambda device=None: setattr(card, "peak", card.allocated),
        "empty_cache": lambda: None,
        "synchronize": lambda device=None: card.wait("synchronize"),
        "Stream": Stream,
        "Event": Event,
        "current_stream": Stream,
        "stream": lambda stream: nullcontext(),
        "CUDAGraph": Graph,
        "graph": capture,
        "graph_pool_handle": lambda: (0, 1),
    }
    for name, function in functions.items():
        patch.setattr(torch.cuda, name, function)


def _asked_by_treadle():
    """Other libraries are told that there is no card, or they would go on to call the real driver."""
    return sys._getframe(1).f_globals["__name__"].startswith("treadle.")
