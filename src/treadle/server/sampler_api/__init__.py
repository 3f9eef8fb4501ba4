"""Sampling and training in plain JSON, for clients that have an HTTP library and no tokenizer."""

from fastapi import APIRouter

from treadle.server.sampler_api import datasets, sampling, training

router = APIRouter(tags=["Sampler API"])
for routes in (sampling, training, datasets):
    router.include_router(routes.router)
