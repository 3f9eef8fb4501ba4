"""OpenAI's routes. `model` is the base model, or the URI of one of the tenant's adapters."""

from functools import partial

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError

from treadle.chat_api.bodies import Body, TextBody, VisionChatBody
from treadle.chat_api.completion import Completion, SampleCall
from treadle.chat_api.events import EventStream
from treadle.chat_api.refusals import NotFound, Refusal
from treadle.chat_api.replies import json_reply, shape_faults, while_connected
from treadle.chat_api.responses import ResponsesBody, response_events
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


@router.post("/responses")
async def responses(asked: ResponsesBody, request: Request, tenant: Tenant, service: TheService) -> Response:
    """A stream begins only when the whole response is ready."""
    if asked.hosted_tools:
        raise Refusal(f"This server has no {asked.hosted_tools[0][:80]} tool. It takes functions.")
    try:
        body = VisionChatBody.model_validate(asked.as_chat() | {"n": 1})
    except ValidationError as error:
        raise Refusal(shape_faults(error.errors())) from None
    completion, sample = await _completion(body, tenant, service)
    response = asked.response(await while_connected(request.receive, completion.whole(sample)))
    return EventStream(response_events(response), named=True) if asked.stream else json_reply(response)


async def _answer(body: Body, request: Request, tenant: str, service: Service) -> Response:
    completion, sample = await _completion(body, tenant, service)
    if body.stream:
        return EventStream(completion.chunks(sample))
    return json_reply(await while_connected(request.receive, completion.whole(sample)))


async def _completion(body: Body, tenant: str, service: Service) -> tuple[Completion, SampleCall]:
    sample = partial(service.sample, tenant, _weights(service, tenant, body.model))
    prompt = await body.prompt_tokens(service.chat, service.max_tokens)
    return Completion(body, prompt, service.chat, service.max_tokens), sample


def _weights(service: Service, tenant: str, model: str) -> Snapshot | None:
    if model == service.config.model:
        return None
    if "://" not in model:
        raise NotFound(f"There is no model {model!r}. Name {service.config.model!r}, or an adapter from /v1/models.")
    return snapshot_at(service, tenant, model)
