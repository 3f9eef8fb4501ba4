"""Times the phases of a step."""

import contextlib
import time
from collections.abc import Iterator

from treadle.monitor.metrics import Metrics


class Stopwatch:
    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}

    @contextlib.contextmanager
    def step(self, step: int) -> Iterator[None]:
        self._seconds = {}
        yield

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[name] = time.perf_counter() - began

    def metrics(self) -> Metrics:
        times = {**self._seconds, "step": sum(self._seconds.values())}
        return {f"time/{name}": seconds for name, seconds in times.items()}
