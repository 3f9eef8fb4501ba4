"""Chooses which of several replicas serves a request, and moves the request on if that one dies."""

import asyncio
import threading
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import TypeVar

from treadle.errors import TreadleError
from treadle.types import SamplingParams

T = TypeVar("T")

REST_SECONDS = 0.5
REMEMBERED_GROUPS = 65536
PREFIX_TOKENS = 256


def group_of(prompt: Sequence[int], params: SamplingParams) -> Hashable:
    """What a group's requests have in common: its seed, or without one the start of the prompt."""
    return hash(tuple(prompt[:PREFIX_TOKENS])) if params.seed is None else params.seed


class Balancer:
    """A load balancer that keeps each group on one replica, for its prefix. Any thread's loop may call it."""

    def __init__(self, replicas: int, patience: float = 0.0, first: int = 0) -> None:
        """With none left, a request waits `patience` seconds for a replacement. Ties go to `first` and onwards."""
        self._order = [(first + step) % replicas for step in range(replicas)]
        self._patience = patience
        self._lock = threading.Lock()
        self._busy = [0] * replicas
        self._resting_until = [0.0] * replicas
        self._homes: OrderedDict[Hashable, int] = OrderedDict()

    async def run(self, group: Hashable, call: Callable[[int], Awaitable[T]]) -> T:
        """Runs `call` on a replica, and on another if it raises ConnectionError. No other error is tried again."""
        failed: set[int] = set()
        deadline = None
        while True:
            replica = self._take(group, failed)
            try:
                return await call(replica)
            except ConnectionError as error:
                self._resting_until[replica] = time.monotonic() + REST_SECONDS
                failed.add(replica)
                if len(failed) == len(self._order):
                    deadline = deadline or time.monotonic() + self._patience
                    if time.monotonic() >= deadline:
                        raise TreadleError(f"No sampler is left. The last one failed with: {error}") from error
                    failed.clear()
                    await asyncio.sleep(REST_SECONDS)
            finally:
                with self._lock:
                    self._busy[replica] -= 1

    def _take(self, group: Hashable, failed: set[int]) -> int:
        with self._lock:
            untried = [replica for replica in self._order if replica not in failed]
            choices = [replica for replica in untried if self._resting_until[replica] <= time.monotonic()] or untried
            home = self._homes.pop(group, None)
            replica = home if home in choices else min(choices, key=self._busy.__getitem__)
            self._homes[group] = replica
            if len(self._homes) > REMEMBERED_GROUPS:
                self._homes.popitem(last=False)
            self._busy[replica] += 1
            return replica
