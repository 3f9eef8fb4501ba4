"""HTTP to one vLLM server. Every call has a deadline, and every failure is either passing or permanent."""

import asyncio
from typing import Any

import httpx
import msgspec

from treadle.errors import TreadleError
from treadle.runtime.loopback import is_loopback
from treadle.vllm.config import KEY_VARIABLE

SHORT_SECONDS = 30.0
_FLAGS = {"/inference/": "--enable-scale-out", "/v1/load_lora": "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"}


class Refused(TreadleError):
    """A healthy server said no, and would say so again."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class VllmClient:
    """An HTTP client of one vLLM server. It raises ConnectionError if that is gone, unhealthy or late."""

    def __init__(self, url: str, key: str | None, seconds: float) -> None:
        self.url = url.rstrip("/")
        self.seconds = seconds
        self.short_seconds = min(seconds, SHORT_SECONDS)
        try:
            host = httpx.URL(url).host
        except httpx.InvalidURL as error:
            raise TreadleError(f"vllm.urls holds {url!r}, which is not a URL: {error}") from error
        self._http = httpx.AsyncClient(
            headers={"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {}),
            # A kept connection that the server has just closed would look like its death.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            timeout=httpx.Timeout(None, connect=SHORT_SECONDS),
            trust_env=not is_loopback(host),
        )

    async def get(self, route: str) -> Any:
        return await self._call("GET", route, None, self.seconds)

    async def post(self, route: str, body: object = None, seconds: float | None = None) -> Any:
        return await self._call("POST", route, body, seconds or self.seconds)

    async def check_health(self) -> None:
        response = await self._send("GET", "/health", None, self.short_seconds)
        if not response.is_success:
            raise ConnectionError(f"vLLM at {self.url} answered its health check with {response.status_code}.")

    async def close(self) -> None:
        await self._http.aclose()

    async def _call(self, method: str, route: str, body: object, seconds: float) -> Any:
        response = await self._send(method, route, body, seconds)
        if response.is_success:
            is_json = "json" in response.headers.get("content-type", "")
            return msgspec.json.decode(response.content) if is_json else response.text
        status, text = response.status_code, response.text[:1000]
        message = f"vLLM at {self.url} answered {route} with {status}: {text}"
        if status in (502, 503, 504):
            raise ConnectionError(message)
        if status >= 500:
            await self.check_health()
        if status == 401:
            message += f" Set {KEY_VARIABLE} to its key."
        if status == 404 and '"Not Found"' in text:  # The route is missing, not a model or an adapter.
            flag = next((flag for start, flag in _FLAGS.items() if route.startswith(start)), "VLLM_SERVER_DEV_MODE=1")
            raise Refused(f"{message} It must be vLLM 0.32 or newer, started with {flag}.")
        raise Refused(message, status)

    async def _send(self, method: str, route: str, body: object, seconds: float) -> httpx.Response:
        content = None if body is None else msgspec.json.encode(body)
        try:
            async with asyncio.timeout(seconds):
                return await self._http.request(method, self.url + route, content=content)
        except TimeoutError as error:
            raise ConnectionError(f"vLLM at {self.url} did not answer {route} within {seconds:g} s.") from error
        except httpx.TransportError as error:
            raise ConnectionError(f"vLLM at {self.url} did not answer {route}: {error or repr(error)}") from error
