"""OpenAI's routes. `model` is the base model, or the URI of one of the tenant's adapters."""

from functools import partial

from fastapi import APIRouter, Request, Response

from treadle.chat_api.bodies import Body, TextBody, VisionChatBody
from treadle.chat_api.completion import Completion
from treadle.chat_api.events import EventStream
from treadle.chat_api.refusals import NotFound
from treadle.chat_api.replies import json_reply, while_connected
from treadle.server.requests import Tenant, TheService
from treadle.server.sampler_api.adapter_uris import SNAPSHOT, snapshot_at
from treadle.server.service import Service
from treadle.server.snapshots import Snapshot

router = APIRouter(prefix="/v1", tags=["OpenAI API"])


@router.get("/models")
async def models(tenant: Tenant, service: TheService) -> Response:
    """`created` is 0 where no time is kept."""
    base = service.config.model
    saved = {each.uri: int(each.created) for each in service.checkpoints.of(tenant) if each.base_model == base}
    snapshots = service.snapshots.live.values()
    published = {SNAPSHOT + each.id: 0 for each in snapshots if each.tenant == tenant and each.session}
    data = [
        {"id": id, "object": "model", "created": created, "owned_by": "treadle"}
        for id, created in ({base: 0} | saved | published).items()
    ]
    return json_reply({"object": "list", "data": data})


@router.post("/completions")
async def completions(body: TextBody, request: Request, tenant: Tenant, service: TheService) -> Response:
    return await _answer(body, request, tenant, service)


@router.post("/chat/completions")
async def chat_completions(body: VisionChatBody, request: Request, tenant: Tenant, service: TheService) -> Response:
    return await _answer(body, request, tenant, service)


async def _answer(body: Body, request: Request, tenant: str, service: Service) -> Response:
    sample = partial(service.sample, tenant, _weights(service, tenant, body.model))
    prompt = await body.prompt_tokens(service.chat, service.max_tokens)
    completion = Completion(body, prompt, service.chat, service.max_tokens)
    if body.stream:
        return EventStream(completion.chunks(sample))
    return json_reply(await while_connected(request.receive, completion.whole(sample)))


def _weights(service: Service, tenant: str, model: str) -> Snapshot | None:
    if model == service.config.model:
        return None
    if "://" not in model:
        raise NotFound(f"There is no model {model!r}. Name {service.config.model!r}, or an adapter from /v1/models.")
    return snapshot_at(service, tenant, model)
