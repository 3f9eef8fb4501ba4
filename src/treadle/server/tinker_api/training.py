"""The routes of a `TrainingClient`."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import APIRouter, Request

from treadle.model.config import LoraConfig, Target
from treadle.model.loading import why_transformers
from treadle.server.checkpoints import Kind
from treadle.server.policies import HostedPolicy
from treadle.server.requests import Tenant, TheService
from treadle.server.service import Service
from treadle.server.sessions import Session
from treadle.server.tinker_api import batches, bodies
from treadle.server.tinker_api.clients import SamplingSession, client_of
from treadle.server.tinker_api.connecting import BodyField
from treadle.server.tinker_api.futures import Result
from treadle.server.tinker_api.order import Gap
from treadle.server.tinker_api.records import check_ttl
from treadle.types import AdamStep

ALPHA = 32.0  # The SDK sends none.

router = APIRouter()


@router.post("/create_model")
async def create_model(body: bodies.CreateModel, service: TheService, tenant: Tenant) -> dict[str, Any]:
    async def create(session: Session, id: str) -> HostedPolicy:
        asked = body.lora_config
        switches: dict[Target, bool] = {
            "attention": asked.train_attn,
            "mlp": asked.train_mlp,
            "experts": asked.train_mlp and service.chat.routing is not None and not why_transformers(service.chat),
            "lm_head": asked.train_unembed,
        }
        lora = LoraConfig(rank=asked.rank, alpha=ALPHA, targets=tuple(name for name, on in switches.items() if on))
        seed = secrets.randbits(63) if asked.seed is None else asked.seed
        return await service.policies.create(session, id, lora, seed=seed, metadata=body.user_metadata)

    return _new_model(service, tenant, body, create)


@router.post("/load_weights")
async def load_weights(body: bodies.LoadWeights, service: TheService, tenant: Tenant) -> dict[str, Any]:
    async def restore(session: Session, id: str) -> HostedPolicy:
        return await service.restore(session, id, body.path, optimizer=body.optimizer, metadata=body.user_metadata)

    return _new_model(service, tenant, body, restore)


@router.post("/get_info")
async def get_info(model_id: BodyField, service: TheService, tenant: Tenant) -> dict[str, Any]:
    rank = service.policies.get(tenant, model_id).lora.rank
    name = service.config.model
    model = {"model_name": name, "tokenizer_id": name}
    return {"model_id": model_id, "model_name": name, "model_data": model, "is_lora": True, "lora_rank": rank}


@router.post("/forward_backward")
async def forward_backward(request: Request, service: TheService, tenant: Tenant) -> dict[str, Any]:
    body = await request.body()
    message = await asyncio.to_thread(batches.parse, body)

    async def run(policy: HostedPolicy) -> Result:
        batch = await asyncio.to_thread(batches.read_batch, message, service)
        result = await service.policies.run(policy, batch.rows, None if message.forward_only else batch.loss)
        return await asyncio.to_thread(batches.write_output, batch, result)

    place = bodies.Ordered(model_id=message.model_id, seq_id=message.seq_id)
    return _in_order(service, tenant, place, run, chunk_bytes=len(body), backward=not message.forward_only)


@router.post("/optim_step")
async def optim_step(body: bodies.OptimStep, service: TheService, tenant: Tenant) -> dict[str, Any]:
    async def update(policy: HostedPolicy) -> Result:
        adam = bodies.Adam.model_validate(body.adam_params or body.optimizer_params or {})
        adam.refuse_unsupported()
        step = AdamStep(
            lr=adam.learning_rate,
            betas=(adam.beta1, adam.beta2),
            eps=adam.eps,
            weight_decay=adam.weight_decay,
            clip=adam.grad_clip_norm,
        )
        return {"metrics": {"grad_norm": await service.policies.optim_step(policy, step, body.seq_id)}}

    return _in_order(service, tenant, body, update)


@router.post("/save_weights")
async def save_weights(body: bodies.Save, service: TheService, tenant: Tenant) -> dict[str, Any]:
    return _save(service, tenant, body, "weights")


@router.post("/save_weights_external")
async def save_weights_external(body: bodies.Save, service: TheService, tenant: Tenant) -> dict[str, Any]:
    return _save(service, tenant, body, "external_weights")


@router.post("/save_weights_for_sampler")
async def save_weights_for_sampler(body: bodies.SaveForSampler, service: TheService, tenant: Tenant) -> dict[str, Any]:
    sampler_seq_id = body.sampling_session_seq_id
    if sampler_seq_id is None:
        return _save(service, tenant, body, "sampler_weights")

    async def publish(policy: HostedPolicy) -> Result:
        client = client_of(service, tenant, policy.id)
        moving = body.kind == "inflight"
        into = client.in_flight.get(policy.id) if moving else None
        snapshot = await service.snapshots.publish(policy.session, await service.policies.weights(policy), into)
        if moving:
            client.in_flight[policy.id] = snapshot
        return {"sampling_session_id": client.add_sampler(sampler_seq_id, SamplingSession(snapshot))}

    return _in_order(service, tenant, body, publish)


def _save(service: Service, tenant: str, body: bodies.Save, kind: Kind) -> dict[str, Any]:
    async def save(policy: HostedPolicy) -> Result:
        ttl = check_ttl(body.ttl_seconds)
        name = body.path or ""
        saved = await service.save(
            policy, kind, name, overwrite=body.overwrite, ttl_seconds=ttl, metadata=body.user_metadata
        )
        return {"path": saved.uri}

    return _in_order(service, tenant, body, save)


def _new_model(
    service: Service, tenant: str, body: bodies.NewModel, make: Callable[[Session, str], Awaitable[HostedPolicy]]
) -> dict[str, Any]:
    client = client_of(service, tenant, body.session_id)
    id = f"{client.session.id}:train:{body.model_seq_id}"  # After a load, the SDK assumes this form.
    body.refuse_unsupported()
    if body.base_model is not None:
        service.check_model(body.base_model)

    async def run() -> Result:
        return {"model_id": (await make(client.session, id)).id}

    return client.futures.start(id, run)


def _in_order(
    service: Service,
    tenant: str,
    body: bodies.Ordered,
    work: Callable[[HostedPolicy], Awaitable[Result]],
    *,
    chunk_bytes: int = 0,
    backward: bool = False,
) -> dict[str, Any]:
    """Accepts the request at once, even a bad one: its `seq_id` is spent either way, and must not leave a gap."""
    policy = service.policies.get(tenant, body.model_id)
    client = client_of(service, tenant, body.model_id)
    order = client.orders[policy.id]

    async def run() -> Result:
        turn = order.arrive(body.seq_id, chunk=chunk_bytes > 0)
        try:
            body.refuse_unsupported()
            with service.queued(tenant, chunk_bytes):
                await turn
                return await work(policy)
        except Exception as error:
            if isinstance(error, Gap) and isinstance(body, bodies.OptimStep):
                await service.policies.call_off_update(policy, body.seq_id)
            elif backward or isinstance(error, Gap):  # What never arrived may have been a backward pass.
                policy.note_failure(body.seq_id)
            raise
        finally:
            order.leave(body.seq_id)

    return client.futures.start(f"{policy.id}:{body.seq_id}", run)
