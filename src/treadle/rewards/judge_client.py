"""Asks a model over the OpenAI protocol, patiently, and never asks the same thing twice."""

import asyncio
import hashlib
import json
import os
import random
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import httpx

from treadle.errors import TreadleError

T = TypeVar("T")

CACHED = 20_000
FIRST_WAIT, LONGEST_WAIT = 0.5, 60.0
PASSING = (408, 409, 429)


@dataclass(frozen=True)
class Ruling(Generic[T]):
    value: T | None = None
    error: str | None = None
    tokens: tuple[int, int] = (0, 0)
    """Of the prompt and of the reply. What comes from the cache cost none."""


class JudgeClient:
    """It is used on one event loop."""

    def __init__(self, url: str, key_variable: str, timeout: float, concurrency: int, retries: int) -> None:
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise TreadleError(f"url is not an address: {error}") from None
        if address.scheme not in ("http", "https") or not address.host:
            raise TreadleError("url must begin with http:// or https://, as in http://127.0.0.1:8000/v1.")
        if address.userinfo:
            raise TreadleError(f"url holds a password, which would be stored with the run. Put it in {key_variable}.")
        path = address.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._url, self._key_variable = address.copy_with(path=f"{path}/chat/completions"), key_variable
        self._key = os.environ.get(key_variable, "").strip()
        headers = {"Authorization": f"Bearer {self._key or 'unused'}"}  # Local servers may want one, and take any.
        self._http = httpx.AsyncClient(headers=headers, timeout=None, limits=httpx.Limits(max_connections=concurrency))
        self._timeout, self._retries, self._slots = timeout, retries, asyncio.Semaphore(concurrency)
        self._asked: OrderedDict[bytes, asyncio.Task[Ruling[Any]]] = OrderedDict()

    async def ask(self, body: dict[str, Any], read: Callable[[str], T]) -> Ruling[T]:
        """`read` takes the reply's text, and raises ValueError if that is no verdict."""
        content = json.dumps(body).encode()
        if asked := self._asked.get(key := hashlib.sha256(content).digest()):
            self._asked.move_to_end(key)
            return replace(await asyncio.shield(asked), tokens=(0, 0))
        asked = self._asked[key] = asyncio.create_task(self._ruling(content, read))
        asked.add_done_callback(lambda done: (done.cancelled() or done.result().error) and self._asked.pop(key, None))
        if len(self._asked) > CACHED:
            self._asked.popitem(last=False)
        return await asyncio.shield(asked)

    async def _ruling(self, content: bytes, read: Callable[[str], T]) -> Ruling[T]:
        if isinstance(response := await self._post(content), str):
            return Ruling(error=self._without_key(response))
        tokens, text = (0, 0), response.text
        try:
            reply = response.json()
            usage, choice = reply.get("usage") or {}, reply["choices"][0]
            tokens = int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0)
            text = choice["message"]["content"] or ""
            if choice.get("finish_reason") == "length":
                raise ValueError("it was cut off, so raise max_tokens")
            return Ruling(read(self._without_key(text)), tokens=tokens)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            said = self._without_key(str(text))[:200]
            return Ruling(error=f"its verdict cannot be read ({error}): {said!r}", tokens=tokens)

    async def _post(self, content: bytes) -> httpx.Response | str:
        """The response, or why there is none. A wait keeps its place, so that a busy server gets fewer requests."""
        async with self._slots:
            for attempt in range(self._retries + 1):
                wait = FIRST_WAIT * 2**attempt * random.uniform(1, 1.5)
                try:
                    async with asyncio.timeout(self._timeout):
                        headers = {"Content-Type": "application/json"}
                        response = await self._http.post(self._url, content=content, headers=headers)
                except (httpx.HTTPError, TimeoutError) as error:
                    fault = f"{self._url} gave no answer ({str(error) or type(error).__name__})"
                else:
                    if response.is_success:
                        return response
                    fault = f"{self._url} answered {response.status_code}: {self._without_key(response.text)[:300]}"
                    if response.status_code in (401, 403):
                        return f"{fault} The key is read from {self._key_variable}."
                    if response.status_code < 500 and response.status_code not in PASSING:
                        return fault
                    if (asked := response.headers.get("Retry-After", "")).replace(".", "", 1).isdecimal():
                        wait = max(wait, float(asked))
                if attempt < self._retries:
                    await asyncio.sleep(min(wait, LONGEST_WAIT))
        return f"{fault}, in {self._retries + 1} tries"

    def _without_key(self, text: str) -> str:
        """Servers quote a key that they refuse, and errors are stored with the run."""
        return text.replace(self._key, "[key]") if self._key else text
