"""The routes of the `RestClient` and the `tinker` command: a key's sessions, runs and checkpoints."""

import asyncio
import hmac
import secrets
import time
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Body, Depends, Query, Request
from fastapi.responses import FileResponse

from treadle.chat_api.refusals import NotFound, Refusal
from treadle.model.adapter_shape import ADAPTER_WEIGHTS
from treadle.model.config import TARGET_GROUPS, LoraConfig
from treadle.runtime.hub import ADAPTER_CONFIG
from treadle.server.checkpoints import Checkpoint
from treadle.server.requests import Tenant, TheService
from treadle.server.service import Service
from treadle.server.tinker_api.clients import client_of
from treadle.server.tinker_api.connecting import BodyField

LINK_SECONDS = 3600
MOST_TTL_SECONDS = 100 * 365 * 86400
TYPES = {"weights": "training", "sampler_weights": "sampler", "external_weights": "external"}
CHECKPOINT = "/training_runs/{run_id}/checkpoints/{kind}/{name}"
_LINK_SECRET = secrets.token_bytes(32)

router = APIRouter()


async def _checkpoint(run_id: str, kind: str, name: str, service: TheService, tenant: Tenant) -> Checkpoint:
    return service.checkpoints.get(tenant, f"tinker://{run_id}/{kind}/{name}")


TheCheckpoint = Annotated[Checkpoint, Depends(_checkpoint)]
Count = Annotated[int, Query(ge=0)]


@router.get("/auth/apikey/me")
async def describe_key(tenant: Tenant) -> dict[str, Any]:
    details = {"org_details": {"name": "Treadle"}, "user_details": {"email": _owner(tenant)}}
    return {"key_id": 0, "name": _owner(tenant), "note": "", "details": details}


@router.get("/sessions")
async def list_sessions(service: TheService, tenant: Tenant, limit: Count = 20, offset: Count = 0) -> dict[str, Any]:
    return _page("sessions", [session.id for session in reversed(service.sessions.of(tenant))], limit, offset)


@router.get("/sessions/{session_id}")
async def get_session(session_id: str, service: TheService, tenant: Tenant) -> dict[str, Any]:
    client = client_of(service, tenant, session_id)
    return {
        "training_run_ids": [policy.id for policy in service.policies.of(tenant) if policy.session is client.session],
        "sampler_ids": list(client.samplers),
        "user_metadata": client.session.metadata,
        "display_name": client.display_name,
    }


@router.get("/training_runs")
async def list_runs(
    service: TheService, tenant: Tenant, limit: Count = 20, offset: Count = 0, project_id: str | None = None
) -> dict[str, Any]:
    if project_id:
        raise Refusal("This server does not support project_id.")
    runs = sorted(_runs(service, tenant).values(), key=lambda run: run["last_request_time"], reverse=True)
    return _page("training_runs", runs, limit, offset)


@router.get("/training_runs/{run_id}")
async def get_run(run_id: str, service: TheService, tenant: Tenant) -> dict[str, Any]:
    if run := _runs(service, tenant).get(run_id):
        return run
    raise NotFound(f"This key has no training run {run_id!r}. A run that saved nothing ends with its session.")


@router.get("/training_runs/{run_id}/checkpoints")
async def list_run_checkpoints(run_id: str, service: TheService, tenant: Tenant) -> dict[str, Any]:
    await get_run(run_id, service, tenant)
    return {"checkpoints": [_described(each) for each in service.checkpoints.of(tenant) if each.model_id == run_id]}


@router.get("/checkpoints")
async def list_checkpoints(
    service: TheService, tenant: Tenant, limit: Count = 100, offset: Count = 0
) -> dict[str, Any]:
    return _page("checkpoints", [_described(each) for each in reversed(service.checkpoints.of(tenant))], limit, offset)


@router.post("/weights_info")
async def weights_info(tinker_path: BodyField, service: TheService, tenant: Tenant) -> dict[str, Any]:
    checkpoint = service.checkpoints.get(tenant, tinker_path)
    lora = LoraConfig.model_validate(checkpoint.lora)
    return {
        "base_model": checkpoint.base_model,
        "is_lora": True,
        "lora_rank": lora.rank,
        "train_attn": not lora.modules().isdisjoint(TARGET_GROUPS["attention"]),
        "train_mlp": not lora.modules().isdisjoint({*TARGET_GROUPS["mlp"], "experts"}),
        "train_unembed": "lm_head" in lora.modules(),
    }


@router.delete(CHECKPOINT)
async def delete_checkpoint(checkpoint: TheCheckpoint, service: TheService) -> None:
    await service.delete(checkpoint)


@router.put(CHECKPOINT + "/ttl")
async def set_ttl(
    checkpoint: TheCheckpoint, service: TheService, ttl_seconds: Annotated[int | None, Body(embed=True)] = None
) -> None:
    service.checkpoints.set_expiry(checkpoint, check_ttl(ttl_seconds))


@router.get(CHECKPOINT + "/external_weights_urls")
async def download_links(checkpoint: TheCheckpoint, request: Request, service: TheService) -> dict[str, Any]:
    """Signed links to an adapter's files. The SDK fetches them with no key."""
    if checkpoint.kind == "weights":
        raise Refusal(f"{checkpoint.uri} is not a PEFT adapter. Load it, then call save_weights_external.")
    if service.config.quantize:
        raise Refusal(
            f"This server rounds its model to {service.config.quantize}. PEFT would put the adapter on the unrounded "
            "one, which answers differently. To download it all the same, start the server without quantize."
        )
    expires = int(time.time()) + LINK_SECONDS
    urls = {}
    for file in ADAPTER_CONFIG, ADAPTER_WEIGHTS:
        url = request.url_for("download_checkpoint_file", id=checkpoint.id, file=file)
        urls[file] = str(url.include_query_params(expires=expires, signature=_signature(checkpoint.id, file, expires)))
    return {"urls": urls, "expires": _date(expires)}


@router.get("/files/{id}/{file}")
async def download_checkpoint_file(
    id: str, file: str, service: TheService, expires: int = 0, signature: str = ""
) -> FileResponse:
    valid = hmac.compare_digest(signature.encode(), _signature(id, file, expires).encode()) and time.time() < expires
    checkpoint = service.checkpoints.with_id(id) if valid else None
    if checkpoint:
        return FileResponse(await asyncio.to_thread(service.checkpoints.whole_folder, checkpoint) / file)
    raise NotFound("This link is wrong or has expired, or its checkpoint was deleted.")


def check_ttl(seconds: int | None) -> int | None:
    if seconds is not None and not 0 < seconds <= MOST_TTL_SECONDS:
        raise Refusal("ttl_seconds must be between one second and a century. None keeps a checkpoint for good.")
    return seconds


def _runs(service: Service, tenant: str) -> dict[str, dict[str, Any]]:
    """The tenant's training runs: those under way, and those that have left a checkpoint."""
    runs: dict[str, dict[str, Any]] = {}

    def note(id: str, model: str, rank: int, metadata: dict[str, Any], used: float) -> dict[str, Any]:
        run = runs.setdefault(id, {"training_run_id": id, "model_owner": _owner(tenant), "is_lora": True})
        run.update(base_model=model, lora_rank=rank, user_metadata=metadata, last_request_time=_date(used))
        return run

    for each in service.checkpoints.of(tenant):
        run = note(each.model_id, each.base_model, each.lora["rank"], each.run_metadata, each.created)
        if each.kind != "external_weights":
            run["last_checkpoint" if each.kind == "weights" else "last_sampler_checkpoint"] = _described(each)
    for policy in service.policies.of(tenant):
        note(policy.id, service.config.model, policy.lora.rank, policy.metadata, policy.last_used)
    return runs


def _described(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "checkpoint_id": f"{checkpoint.kind}/{checkpoint.name}",
        "checkpoint_type": TYPES[checkpoint.kind],
        "tinker_path": checkpoint.uri,
        "base_model": checkpoint.base_model,
        "size_bytes": checkpoint.size,
        "user_metadata": checkpoint.metadata,
        "time": _date(checkpoint.created),
        "expires_at": None if checkpoint.expires is None else _date(checkpoint.expires),
    }


def _page(name: str, items: list[Any], limit: int, offset: int) -> dict[str, Any]:
    cursor = {"offset": offset, "limit": limit, "total_count": len(items)}
    return {name: items[offset : offset + limit], "cursor": cursor}


def _owner(tenant: str) -> str:
    """An issued key's name, or the start of another key's hash."""
    return tenant.removeprefix("name:") if tenant.startswith("name:") else tenant[:12]


def _signature(id: str, file: str, expires: int) -> str:
    return hmac.digest(_LINK_SECRET, f"{id}/{file}/{expires}".encode(), "sha256").hex()


def _date(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
