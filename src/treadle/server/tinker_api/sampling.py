"""The routes of a `SamplingClient`."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from fastapi import APIRouter
from tinker.proto import tinker_public_pb2 as pb

from treadle.server.requests import Tenant, TheService
from treadle.server.tinker_api.bodies import CreateSampler, TinkerSampleRequest
from treadle.server.tinker_api.chunks import Picture, join_chunks, unknown_chunk
from treadle.server.tinker_api.clients import SamplingSession, client_of
from treadle.types.sampling import Sample, SamplingParams, TopLogprobs

NO_LOGPROB = -99999.0  # With id 0, what the SDK takes for an empty cell.

router = APIRouter()


@router.post("/create_sampling_session")
async def create_sampler(body: CreateSampler, service: TheService, tenant: Tenant) -> dict[str, Any]:
    client = client_of(service, tenant, body.session_id)
    path = body.model_path
    body.refuse_unsupported()
    if body.base_model is not None:
        service.check_model(body.base_model)
    sampler = SamplingSession(None if path is None else service.snapshot_of(tenant, path), path)
    return {"sampling_session_id": client.add_sampler(body.sampling_session_seq_id, sampler)}


@router.get("/samplers/{sampler_id}")
async def get_sampler(sampler_id: str, service: TheService, tenant: Tenant) -> dict[str, Any]:
    sampler = client_of(service, tenant, sampler_id).sampler(sampler_id)
    return {"sampler_id": sampler_id, "base_model": service.config.model, "model_path": sampler.path}


@router.post("/asample")
async def asample(body: TinkerSampleRequest, service: TheService, tenant: Tenant) -> dict[str, Any]:
    client = client_of(service, tenant, body.sampling_session_id)
    snapshot = client.sampler(body.sampling_session_id).snapshot
    body.refuse_unsupported()
    if others := {chunk.type for chunk in body.prompt.chunks} - {"encoded_text", "image", None}:
        raise unknown_chunk(others.pop())
    chunks = [
        Picture(chunk.data, chunk.expected_tokens) if chunk.type == "image" else np.array(chunk.tokens, np.int64)
        for chunk in body.prompt.chunks
    ]
    if any(isinstance(chunk, Picture) for chunk in chunks):
        tokens, images = await asyncio.to_thread(join_chunks, chunks, service)
    else:
        tokens, images = join_chunks(chunks, service)
    prompt = tokens.tolist()
    room = max(service.max_tokens - len(prompt), 0)
    params = replace(_params(body, service.chat.stop_ids, room), images=images)
    service.check_sampling(prompt, params)

    async def run() -> bytes:
        samples = await service.sample(tenant, snapshot, prompt, params, queued=True)
        return await asyncio.to_thread(_response, body, samples)

    id = f"{body.sampling_session_id}:{body.seq_id}"
    sequence_ids = [f"{id}:{index}" for index in range(params.n)]
    # A full queue must be this request's answer: the SDK sends it again, but takes a future's failure as final.
    future = client.futures.start(id, run, cancellable=True, within=service.queued(tenant))
    return future | {"sample_sequence_ids": sequence_ids}


def _params(body: TinkerSampleRequest, ends: tuple[int, ...], room: int) -> SamplingParams:
    asked = body.sampling_params
    stops: Sequence[str | int] = [asked.stop] if isinstance(asked.stop, str) else asked.stop or []
    return SamplingParams(
        max_tokens=room if asked.max_tokens is None else asked.max_tokens,
        n=body.num_samples,
        temperature=asked.temperature,
        top_k=0 if asked.top_k == -1 else asked.top_k,
        top_p=asked.top_p,
        stop_ids=() if asked.stop == [] else (*ends, *(stop for stop in stops if isinstance(stop, int))),
        stop=tuple(stop for stop in stops if isinstance(stop, str)),
        seed=asked.seed,
        prompt_logprobs=bool(body.prompt_logprobs or body.topk_prompt_logprobs),
        top_logprobs=body.topk_sample_logprobs,
        prompt_top_logprobs=body.topk_prompt_logprobs,
    )


def _response(body: TinkerSampleRequest, samples: list[Sample]) -> bytes:
    first = samples[0]
    response = pb.SampleResponse(prompt_cache_hit_tokens=first.cached_tokens)
    for sample in samples:
        response.sequences.add(
            stop_reason=pb.STOP_REASON_STOP if sample.finish == "stop" else pb.STOP_REASON_LENGTH,
            tokens=np.array(sample.tokens, np.int32).tobytes(),
            logprobs=np.array(sample.logprobs, np.float32).tobytes(),
            topk_sampled_logprobs=_top(sample.top_logprobs, body.topk_sample_logprobs) if sample.top_logprobs else None,
        )
    if logprobs := first.prompt_logprobs:
        skipped = max(len(logprobs) - (body.prompt_logprobs_last_n or len(logprobs)), 0)
        if body.prompt_logprobs:
            response.prompt_logprobs = np.array([math.nan] * skipped + logprobs[skipped:], np.float32).tobytes()
        if top := first.prompt_top_logprobs:
            response.topk_prompt_logprobs.CopyFrom(_top([[]] * skipped + top[skipped:], body.topk_prompt_logprobs))
    return response.SerializeToString()


def _top(positions: list[TopLogprobs], k: int) -> pb.TopkLogprobs:
    ids = np.zeros((len(positions), k), np.int32)
    logprobs = np.full((len(positions), k), NO_LOGPROB, np.float32)
    for at, likeliest in enumerate(positions):
        if possible := [pair for pair in likeliest if pair[1] > -math.inf]:
            ids[at, : len(possible)], logprobs[at, : len(possible)] = zip(*possible, strict=True)
    return pb.TopkLogprobs(token_ids=ids.tobytes(), logprobs=logprobs.tobytes(), k=k, length=len(positions))
