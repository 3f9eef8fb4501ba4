"""How a client names weights to sample from. A URI is only ever looked up, and never opened as a path."""

from treadle.server.service import Service
from treadle.server.snapshots import Snapshot

SNAPSHOT = "snapshot://"


def snapshot_at(service: Service, tenant: str, uri: str) -> Snapshot:
    """The snapshot that a URI names. Asking for a published one counts as a heartbeat of its session."""
    if not uri.startswith(SNAPSHOT):
        return service.snapshot_of(tenant, uri)
    snapshot = service.snapshots.get(tenant, uri.removeprefix(SNAPSHOT))
    if snapshot.session:
        snapshot.session.touch()
    return snapshot
