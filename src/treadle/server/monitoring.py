"""Health and Prometheus metrics. They say nothing about any tenant."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

from treadle.server.callers import ANY_KEY
from treadle.server.requests import TheService, tenant_of

HEALTH_PATHS = ("/health", "/api/v1/healthz")

router = APIRouter()


@router.get(HEALTH_PATHS[0])
@router.get(HEALTH_PATHS[1])
async def health() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/metrics")
async def metrics(service: TheService, request: Request) -> Response:
    if not (service.config.needs_issued_keys or request.scope[ANY_KEY]):
        tenant_of(request.scope)  # A server that was not set up for others shows them nothing without an issued key.
    registry = CollectorRegistry()
    policies = service.policies.live.values()
    ProcessCollector(registry=registry)
    Counter("treadle_sampled_tokens", "Tokens in finished samples", registry=registry).inc(service.sampled_tokens)
    gauges = {
        "sessions": ("Open sessions", len(service.sessions)),
        "adapters": ("Adapters in training", len(policies)),
        "resident_adapters": ("Those of them in memory", sum(policy.resident for policy in policies)),
        "snapshots": ("Weights that can be sampled", len(service.snapshots.live)),
        "resident_snapshots": ("Those of them in memory", len(service.snapshots.resident())),
        "unfinished_requests": ("Requests that are waiting or running", service.unfinished.total()),
        "running_sequences": ("Sequences in the engine", service.gate.running.total()),
    }
    for name, (meaning, value) in gauges.items():
        Gauge(f"treadle_{name}", meaning, registry=registry).set(value)
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
