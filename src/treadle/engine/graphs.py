"""CUDA graphs of a step, each checked against the step itself before it is used."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from treadle.runtime.device import is_out_of_memory

log = logging.getLogger(__name__)

MOST_GRAPHS = 128
TOLERANCE = 1e-2

Step = Callable[[], None]


class Graphs:
    """Captures a CUDA graph for each key, and keeps those that were used last."""

    def __init__(self, device: torch.device) -> None:
        self.enabled = device.type == "cuda"
        self._graphs: OrderedDict[Hashable, Step] = OrderedDict()
        self._shared: tuple[Any, torch.cuda.Stream] | None = None

    def get(self, key: Hashable, step: Step, reset: Step, result: Callable[[], Tensor]) -> Step:
        """What to call in place of `step`. After `reset`, a step must give the same `result` again."""
        if self.enabled and key not in self._graphs:
            reset()
            step()  # It compiles the kernels, which cannot happen during a capture.
            expected = result()
            try:
                replay = self._capture(step)
                reset()
                replay()
                agrees = torch.allclose(result(), expected, atol=TOLERANCE, equal_nan=True)
                fault = None if agrees else "a graph gave other log-probs than its step"
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                fault = f"the capture failed ({error})"
            if fault:
                log.warning("CUDA GRAPHS ARE OFF, and sampling will be several times slower: %s.", fault)
                self.enabled = False
            else:
                self._graphs[key] = replay
                if len(self._graphs) > MOST_GRAPHS:
                    self._graphs.popitem(last=False)
        if not self.enabled:
            return step
        self._graphs.move_to_end(key)
        return self._graphs[key]

    def _capture(self, step: Step) -> Step:
        # Graphs never run at the same time and keep nothing in their pool, so they can all share it.
        # torch's own stream for captures stays on the first GPU that used it, and ties cuBLAS's workspace to one pool.
        self._shared = self._shared or (torch.cuda.graph_pool_handle(), torch.cuda.Stream())
        pool, stream = self._shared
        graph = torch.cuda.CUDAGraph()
        # A capture that fails does not put the thread's stream back, so the outer context does.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            step()
        return graph.replay
