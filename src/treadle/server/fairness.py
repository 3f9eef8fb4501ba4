"""Shares the engine's batch, or the learner's time, among tenants."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import AsyncIterator


class FairGate:
    """Lets `capacity` sequences into the engine. A free place goes to the waiting tenant that has the fewest."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.running: Counter[str] = Counter()
        self._waiting: dict[str, deque[tuple[int, asyncio.Future[None]]]] = {}

    @contextlib.asynccontextmanager
    async def admitted(self, tenant: str, sequences: int) -> AsyncIterator[None]:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append((sequences, turn))
        self._admit()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self.running -= Counter({tenant: sequences})
            self._admit()

    def _admit(self) -> None:
        while self._waiting:
            tenant = min(self._waiting, key=self.running.__getitem__)
            # A request holds its places until its last sequence ends, so a tenant with none is never kept out.
            if self.running[tenant] and self.running.total() >= self._capacity:
                return
            line = self._waiting.pop(tenant)  # Popped and put back, so that ties go round.
            sequences, turn = line.popleft()
            if line:
                self._waiting[tenant] = line
            if not turn.cancelled():
                self.running[tenant] += sequences
                turn.set_result(None)
