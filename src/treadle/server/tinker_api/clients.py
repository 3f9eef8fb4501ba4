"""What the server keeps for one `ServiceClient`. Every id that it hands out starts with the session's."""

from collections import OrderedDict, defaultdict
from functools import partial
from typing import NamedTuple

from treadle.chat_api.refusals import NotFound
from treadle.server.service import Service
from treadle.server.sessions import Session
from treadle.server.snapshots import Snapshot
from treadle.server.tinker_api.futures import Futures
from treadle.server.tinker_api.order import RequestOrder

MOST_SAMPLERS = 4096  # An RL loop makes one at every step, and never lets go of any.


class SamplingSession(NamedTuple):
    snapshot: Snapshot | None
    """None is the base model."""
    path: str | None = None


class TinkerClient:
    def __init__(self, session: Session, futures: Futures) -> None:
        self.session = session
        self.display_name: str | None = None
        self.futures = futures
        self.orders: defaultdict[str, RequestOrder] = defaultdict(RequestOrder)
        self.in_flight: dict[str, Snapshot] = {}
        self.samplers: OrderedDict[str, SamplingSession] = OrderedDict()

    def add_sampler(self, seq_id: int, sampler: SamplingSession) -> str:
        id = f"{self.session.id}:sample:{seq_id}"
        self.samplers.setdefault(id, sampler)
        if len(self.samplers) > MOST_SAMPLERS:
            self.samplers.popitem(last=False)
        return id

    def sampler(self, id: str) -> SamplingSession:
        if id not in self.samplers:
            raise NotFound(f"There is no sampler {id!r}. A session keeps the {MOST_SAMPLERS} that it used last.")
        self.samplers.move_to_end(id)
        return self.samplers[id]


def client_of(service: Service, tenant: str, id: str) -> TinkerClient:
    """The tenant's client that the id of a session, model, sampler or future belongs to."""
    session = service.sessions.get(tenant, id.partition(":")[0])
    if TinkerClient not in session.held:
        session.held[TinkerClient] = TinkerClient(
            session, Futures(service.limits.queue, partial(_make_room, service, tenant))
        )
    return session.held[TinkerClient]


def _make_room(service: Service, tenant: str) -> None:
    kept = [each.held[TinkerClient].futures for each in service.sessions.of(tenant) if TinkerClient in each.held]
    while sum(futures.bytes for futures in kept) > service.limits.results_mb * 2**20:
        max(kept, key=lambda futures: futures.bytes).forget_one()
