"""What every route needs from a request: the service and the tenant."""

from typing import Annotated

from fastapi import Depends, Request
from starlette.datastructures import Headers
from starlette.types import Scope

from treadle.server.callers import ANY_KEY
from treadle.server.service import Service


async def _service(request: Request) -> Service:
    return request.app.state.service


def tenant_of(scope: Scope) -> str:
    headers = Headers(scope=scope)
    state = scope["app"].state
    key = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
    return state.keys.tenant(key, issued_only=not scope.get(ANY_KEY))


async def _tenant(request: Request) -> str:
    return tenant_of(request.scope)


TheService = Annotated[Service, Depends(_service)]
Tenant = Annotated[str, Depends(_tenant)]
