"""Keeps the event loop quick to answer while requests arrive in bursts."""

import asyncio
import gc
import sys
from collections.abc import Collection

from starlette.types import ASGIApp, Receive, Scope, Send

AT_ONCE = 4
SWITCH_SECONDS = 0.0005


class Turnstile:
    """Lets a few requests start in each turn of the loop. Otherwise a health check waits behind a whole burst."""

    def __init__(self, app: ASGIApp, exempt: Collection[str]) -> None:
        self._app = app
        self._exempt = exempt
        self._places = asyncio.Semaphore(AT_ONCE)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"] not in self._exempt:
            async with self._places:
                await asyncio.sleep(0)
        await self._app(scope, receive, send)


def tune_interpreter() -> None:
    """Sets the collector and the GIL for a process that only serves. Call it once everything is loaded."""
    gc.freeze()  # A full collection would otherwise walk every object of torch and transformers, and stall all.
    sys.setswitchinterval(SWITCH_SECONDS)  # The loop waits this long for the engine's thread after every system call.
