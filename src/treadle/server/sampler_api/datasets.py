"""The routes of data sets. A data set lasts as long as the session that registered it."""

import asyncio
import uuid
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from treadle.chat_api.refusals import NotFound, Refusal
from treadle.chat_api.replies import json_reply, while_connected
from treadle.chat_api.shapes import StrictShape
from treadle.rewards import Grader
from treadle.server.requests import Tenant, TheService
from treadle.server.sampler_api.graded_tasks import GradedTasks, GradedText, NewDataset
from treadle.server.service import Service
from treadle.server.sessions import Session
from treadle.types import Grade, Task

MAX_DATASETS = 8
MAX_BATCH = 1024

router = APIRouter()


class BatchRequest(StrictShape):
    step: int = Field(ge=0)
    size: int = Field(ge=1, le=MAX_BATCH)
    seed: int | None = None


class SubmittedAnswer(StrictShape):
    index: int = Field(ge=0)
    text: GradedText
    stop_reason: Literal["stop", "length"] = "stop"


class Answers(StrictShape):
    samples: list[SubmittedAnswer] = Field(max_length=MAX_BATCH)


@router.post("/sessions/{id}/datasets")
async def register_dataset(id: str, body: NewDataset, tenant: Tenant, service: TheService) -> dict[str, str | int]:
    session = service.sessions.get(tenant, id)
    if sum(len(_held(each)) for each in service.sessions.of(tenant)) >= MAX_DATASETS:
        raise Refusal(f"This key has {MAX_DATASETS} data sets, which is the limit. Delete one.")
    held = _held(session)
    dataset_id = f"{session.id}:{uuid.uuid4().hex[:12]}"
    held[dataset_id] = None  # Takes the place first, so that requests made at once cannot pass the limit together.
    try:
        dataset = held[dataset_id] = await asyncio.to_thread(GradedTasks, body, service.config.datasets)
    except BaseException:
        del held[dataset_id]
        raise
    return {"id": dataset_id, "rows": len(dataset.tasks)}


@router.post("/datasets/{id}/batch")
async def batch(id: str, body: BatchRequest, tenant: Tenant, service: TheService) -> Response:
    _, dataset = _find(service, tenant, id)
    indices = dataset.batch(body.step, body.size, body.seed)
    return json_reply({"tasks": [{"index": index, "input": _input(dataset.task(index))} for index in indices]})


@router.post("/datasets/{id}/grade")
async def grade(id: str, body: Answers, request: Request, tenant: Tenant, service: TheService) -> Response:
    _, dataset = _find(service, tenant, id)
    pairs = [(answer, dataset.task(answer.index)) for answer in body.samples]
    with service.queued(tenant):
        grades = await while_connected(request.receive, _grades(dataset.grader, pairs))
    return json_reply({"grades": [{"reward": each.reward, "error": each.error} for each in grades]})


@router.delete("/datasets/{id}", status_code=204)
async def delete_dataset(id: str, tenant: Tenant, service: TheService) -> None:
    session, _ = _find(service, tenant, id)
    del _held(session)[id]


def _held(session: Session) -> dict[str, GradedTasks | None]:
    return session.held.setdefault(GradedTasks, {})


def _find(service: Service, tenant: str, id: str) -> tuple[Session, GradedTasks]:
    session = service.sessions.get(tenant, id.partition(":")[0])
    if dataset := _held(session).get(id):
        return session, dataset
    raise NotFound(f"This key has no data set {id!r}.")


def _input(task: Task) -> dict[str, Any]:
    """The task as fields of a sampling request."""
    prompt = {"prompt" if isinstance(task.prompt, str) else "messages": task.prompt}
    return {**prompt, "tools": task.tools} if task.tools else prompt


async def _grades(grader: Grader, pairs: list[tuple[SubmittedAnswer, Task]]) -> list[Grade]:
    return await asyncio.gather(*(grader.grade(a.text, task, finished=a.stop_reason == "stop") for a, task in pairs))
