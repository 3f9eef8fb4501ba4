"""Weights to sample from. They are published in memory; unused ones leave it, and come back when asked for."""

import asyncio
import contextlib
import math
import time
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from torch import Tensor

from treadle.chat_api.refusals import NotFound
from treadle.model.files.weights import read_tensors, write_tensors
from treadle.protocols import SharedSampler
from treadle.server.sessions import Session
from treadle.types import Weights


@dataclass(eq=False)
class Snapshot:
    """One published version of an adapter's weights."""

    tenant: str
    session: Session | None = None
    """The session that it ends with. One that reads a checkpoint ends with that instead."""
    weights: Weights | None = None
    read: Callable[[], Weights] | None = None
    """How to get the weights back once they have left memory."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    last_used: float = field(default_factory=time.monotonic)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    in_engine: bool = False
    users: int = 0


class Snapshots:
    """Every tenant's snapshots, which move between the engine, host memory and the disk."""

    def __init__(self, sampler: SharedSampler, limit: int, keep: int, spill: Path) -> None:
        """A tenant may have `limit` unnamed snapshots. Of all tenants' unused ones, `keep` stay in memory."""
        self._keep = keep
        self._sampler = sampler
        self._limit = limit
        self._spill = spill
        self.live: dict[str, Snapshot] = {}

    def get(self, tenant: str, id: str) -> Snapshot:
        snapshot = self.live.get(id)
        if snapshot is None or snapshot.tenant != tenant:
            raise NotFound("These weights are gone: deleted, past limits.snapshots, or their session has ended.")
        return snapshot

    async def publish(self, session: Session, weights: Weights, into: Snapshot | None = None) -> Snapshot:
        """Makes a frozen snapshot, or gives `into` new weights, which its running requests take up."""
        if into is not None and into.id in self.live:
            async with into.lock:
                into.weights = weights
                into.read = None
                into.last_used = time.monotonic()
                if into.in_engine:
                    await asyncio.to_thread(self._sampler.update_weights, replace(weights, adapter=into.id))
            return into
        if len(self.resident()) >= 2 * self._keep:  # Publishing has outrun the tidying, so it must wait for room.
            await self.evict(math.inf)
        snapshot = Snapshot(session.tenant, session, weights)
        own = [each for each in self.live.values() if each.tenant == session.tenant and each.session]
        self.live[snapshot.id] = snapshot
        if len(own) >= self._limit:
            await self.remove(min(own, key=lambda each: (each.users, each.last_used)))
        return snapshot

    def backed_by(self, tenant: str, id: str, read: Callable[[], Weights]) -> Snapshot:
        return self.live.setdefault(id, Snapshot(tenant, read=read, id=id))

    @contextlib.asynccontextmanager
    async def loaded(self, snapshot: Snapshot) -> AsyncIterator[str]:
        """Yields the snapshot's name in the engine, where it stays until the block ends."""
        snapshot.users += 1
        try:
            if not snapshot.in_engine or snapshot.lock.locked():
                # Shielded: a thread cannot be cancelled, so the lock must be held until it ends.
                await asyncio.shield(self._bring_in(snapshot))
            yield snapshot.id
        finally:
            snapshot.users -= 1
            snapshot.last_used = time.monotonic()

    async def excerpts(self, snapshot: Snapshot) -> list[dict[str, Tensor]]:
        async with self.loaded(snapshot) as name:
            return await asyncio.to_thread(self._sampler.weight_excerpts, name)

    async def remove(self, snapshot: Snapshot) -> None:
        self.live.pop(snapshot.id, None)
        async with snapshot.lock:
            await asyncio.to_thread(self._unload, snapshot)
            (self._spill / snapshot.id).unlink(missing_ok=True)

    def resident(self) -> list[Snapshot]:
        return [snapshot for snapshot in self.live.values() if snapshot.weights or snapshot.in_engine]

    async def evict(self, idle_seconds: float) -> None:
        unused = sorted((each for each in self.resident() if not each.users), key=lambda each: -each.last_used)
        for rank, snapshot in enumerate(unused):
            if rank >= self._keep or time.monotonic() - snapshot.last_used > idle_seconds:
                async with snapshot.lock:
                    if not snapshot.users and snapshot.id in self.live:
                        await asyncio.to_thread(self._spill_out, snapshot)

    async def _bring_in(self, snapshot: Snapshot) -> None:
        async with snapshot.lock:
            self.get(snapshot.tenant, snapshot.id)
            if not snapshot.in_engine:
                await asyncio.to_thread(self._load, snapshot)

    def _load(self, snapshot: Snapshot) -> None:
        weights = snapshot.weights or (snapshot.read and snapshot.read())
        assert weights
        self._sampler.update_weights(replace(weights, adapter=snapshot.id))
        snapshot.in_engine = True

    def _spill_out(self, snapshot: Snapshot) -> None:
        if snapshot.weights and not snapshot.read:
            write_tensors(snapshot.weights.tensors, self._spill / snapshot.id)
            snapshot.read = partial(_read_back, replace(snapshot.weights, tensors={}), self._spill / snapshot.id)
        self._unload(snapshot)

    def _unload(self, snapshot: Snapshot) -> None:
        if snapshot.in_engine:
            self._sampler.remove_adapter(snapshot.id)
        snapshot.weights = None
        snapshot.in_engine = False


def _read_back(empty: Weights, path: Path) -> Weights:
    return replace(empty, tensors=dict(read_tensors([path])))
