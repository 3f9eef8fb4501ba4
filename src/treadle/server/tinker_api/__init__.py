"""The routes that the Tinker SDK calls."""

from fastapi import APIRouter, Request

from treadle.chat_api.refusals import Refusal
from treadle.server.requests import Tenant
from treadle.server.tinker_api import connecting, records, sampling, training

_rest = APIRouter()


@_rest.api_route("/{route:path}", methods=["GET", "POST", "PUT", "DELETE"], include_in_schema=False)
async def unsupported(request: Request, _: Tenant) -> None:
    raise Refusal(f"{request.method} {request.url.path} is not supported by this server.")


PARTS = connecting.router, training.router, sampling.router, records.router, _rest
router = APIRouter(prefix="/api/v1")
for part in PARTS:
    router.include_router(part)
