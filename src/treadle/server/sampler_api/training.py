"""The routes of sessions, and of the adapters that they train."""

import asyncio
import contextlib
import re
import uuid
from typing import Annotated, Self

from fastapi import APIRouter
from pydantic import BeforeValidator, Field, model_validator
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle.algorithms.algorithm import Algorithm
from treadle.algorithms.config import AlgorithmConfig
from treadle.chat_api.refusals import Busy, Refusal
from treadle.chat_api.shapes import StrictShape
from treadle.model.config import LoraConfig
from treadle.server.checkpoints import Kind
from treadle.server.policies import checked_lora
from treadle.server.requests import Tenant, TheService, tenant_of
from treadle.server.sampler_api.adapter_uris import SNAPSHOT
from treadle.server.sampler_api.rows import SampledRow
from treadle.types import AdamStep

Beta = Annotated[float, Field(ge=0, lt=1)]

router = APIRouter()


class NewAdapter(StrictShape):
    lora: Annotated[LoraConfig, BeforeValidator(checked_lora)] = LoraConfig()
    seed: int = Field(0, ge=0, lt=2**63)
    resume_uri: str | None = None
    """A checkpoint that was saved with its optimizer."""

    @model_validator(mode="after")
    def _new_or_resumed(self) -> Self:
        if self.resume_uri is not None and self.model_fields_set & {"lora", "seed"}:
            raise ValueError("resume_uri decides the adapter's shape and weights, so leave out lora and seed")
        return self


class TrainRequest(StrictShape):
    rows: list[SampledRow] = Field(min_length=1)
    advantages: list[float]
    clip_low: float = Field(0.2, ge=0)
    clip_high: float = Field(0.2, ge=0)

    @model_validator(mode="after")
    def _one_advantage_each(self) -> Self:
        if len(self.advantages) != len(self.rows):
            raise ValueError(f"there are {len(self.advantages)} advantages for {len(self.rows)} rows")
        return self


class UpdateRequest(StrictShape):
    lr: float = Field(ge=0)
    betas: tuple[Beta, Beta] = AdamStep.betas
    eps: float = Field(AdamStep.eps, gt=0)
    weight_decay: float = Field(AdamStep.weight_decay, ge=0)
    clip: float = Field(AdamStep.clip, ge=0)


class SaveRequest(StrictShape):
    name: str
    optimizer: bool = False
    overwrite: bool = False


@router.post("/sessions")
async def open_session(tenant: Tenant, service: TheService) -> dict[str, str]:
    return {"id": service.sessions.open(tenant).id}


@router.post("/sessions/{id}/heartbeat", status_code=204)
async def heartbeat(id: str, tenant: Tenant, service: TheService) -> None:
    service.sessions.get(tenant, id)


@router.delete("/sessions/{id}", status_code=204)
async def close_session(id: str, tenant: Tenant, service: TheService) -> None:
    await service.close_session(service.sessions.get(tenant, id))


@router.post("/sessions/{id}/adapters")
async def create_adapter(id: str, body: NewAdapter, tenant: Tenant, service: TheService) -> dict[str, str]:
    session = service.sessions.get(tenant, id)
    adapter = f"{session.id}:{uuid.uuid4().hex[:12]}"
    if body.resume_uri is None:
        await service.policies.create(session, adapter, body.lora, seed=body.seed)
    else:
        await service.restore(session, adapter, body.resume_uri, optimizer=True)
    return {"id": adapter}


class FailedPasses:
    """Notes a `forward_backward` that fails anywhere, even before its route has read the body."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = re.fullmatch(r"/adapters/([^/]+)/forward_backward", scope.get("path", ""))
        if not route:
            return await self._app(scope, receive, send)

        def note() -> None:
            with contextlib.suppress(Refusal):  # It is not this key's adapter.
                scope["app"].state.service.policies.get(tenant_of(scope), route[1]).note_failure()

        async def watch(message: Message) -> None:
            if message.get("status", 200) not in (200, Busy.status):
                note()
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except BaseException:
            note()
            raise


@router.post("/adapters/{id}/forward_backward")
async def forward_backward(id: str, body: TrainRequest, tenant: Tenant, service: TheService) -> dict[str, float]:
    policy = service.policies.get(tenant, id)
    service.check_length(max(len(row.tokens) for row in body.rows))
    # The rows may be from any earlier publish, so the ratio is to the sampler's log-probs.
    algorithm = Algorithm(AlgorithmConfig(clip_low=body.clip_low, clip_high=body.clip_high), stale=True)
    # A row with no advantage has no gradient, so it counts only in the divisor.
    pairs = zip(body.rows, body.advantages, strict=True)
    with service.queued(tenant):
        tokens = await asyncio.to_thread(sum, (int(row.mask.sum()) for row in body.rows)) or 1
        rows = await asyncio.to_thread(list, (row.for_learner(value, 1 / tokens) for row, value in pairs if value))
        metrics = (await service.policies.run(policy, rows, algorithm.loss)).metrics
    return {"loss": metrics.get("loss", 0.0), "clip_fraction": metrics.get("clip_fraction", 0.0) / tokens}


@router.post("/adapters/{id}/optim_step")
async def optim_step(id: str, body: UpdateRequest, tenant: Tenant, service: TheService) -> dict[str, float]:
    policy = service.policies.get(tenant, id)
    with service.queued(tenant):
        return {"grad_norm": await service.policies.optim_step(policy, AdamStep(**dict(body)))}


@router.post("/adapters/{id}/publish")
async def publish(id: str, tenant: Tenant, service: TheService) -> dict[str, str]:
    policy = service.policies.get(tenant, id)
    with service.queued(tenant):
        weights = await service.policies.weights(policy)
        session = service.sessions.get(tenant, policy.session.id)  # Had it closed meanwhile, nothing would free these.
        return {"adapter_uri": SNAPSHOT + (await service.snapshots.publish(session, weights)).id}


@router.post("/adapters/{id}/save")
async def save(id: str, body: SaveRequest, tenant: Tenant, service: TheService) -> dict[str, str]:
    policy = service.policies.get(tenant, id)
    with service.queued(tenant):
        kind: Kind = "weights" if body.optimizer else "sampler_weights"
        checkpoint = await service.save(policy, kind, body.name, overwrite=body.overwrite)
        return {"adapter_uri": checkpoint.uri}


@router.delete("/adapters/{id}", status_code=204)
async def delete_adapter(id: str, tenant: Tenant, service: TheService) -> None:
    await service.policies.remove(service.policies.get(tenant, id))
