"""What a client holds on the server, for as long as it keeps in touch."""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from treadle.chat_api.refusals import NotFound, Refusal

METADATA_BYTES = 2**16


def checked_metadata(metadata: dict[str, Any] | None) -> dict[str, Any]:
    if len(json.dumps(metadata)) > METADATA_BYTES:
        raise Refusal(f"Metadata can be at most {METADATA_BYTES} bytes of JSON.")
    return metadata or {}


@dataclass(eq=False)
class Session:
    tenant: str
    metadata: dict[str, Any]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    last_seen: float = field(default_factory=time.monotonic)
    held: dict[Any, Any] = field(default_factory=dict)
    """Whatever a set of routes keeps for this session, under keys of its own. It goes when the session does."""
    on_close: list[Callable[[], None]] = field(default_factory=list)

    def touch(self) -> None:
        self.last_seen = time.monotonic()


class Sessions:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._open: dict[str, Session] = {}

    def __len__(self) -> int:
        return len(self._open)

    def open(self, tenant: str, metadata: dict[str, Any] | None = None) -> Session:
        if len(self.of(tenant)) >= self._limit:
            raise Refusal(f"This key has {self._limit} open sessions, which is limits.sessions. Close one.")
        session = Session(tenant, checked_metadata(metadata))
        self._open[session.id] = session
        return session

    def get(self, tenant: str, id: str) -> Session:
        """The tenant's session with this id. Asking for it counts as a heartbeat."""
        session = self._open.get(id)
        if session is None or session.tenant != tenant:
            raise NotFound(f"This key has no session {id!r}. It may have been closed, or silent for too long.")
        session.touch()
        return session

    def of(self, tenant: str) -> list[Session]:
        return [session for session in self._open.values() if session.tenant == tenant]

    def silent_for(self, seconds: float) -> list[Session]:
        return [session for session in self._open.values() if time.monotonic() - session.last_seen > seconds]

    def forget(self, session: Session) -> None:
        self._open.pop(session.id, None)
        while session.on_close:
            session.on_close.pop()()
        session.held.clear()
