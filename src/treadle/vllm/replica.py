"""One vLLM server, kept awake, running and on the latest weights. All of it runs on the sampler's event loop."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from treadle.errors import TreadleError
from treadle.vllm.checks import Expectations, Facts
from treadle.vllm.client import Refused, VllmClient
from treadle.vllm.nccl import NcclSender
from treadle.vllm.snapshots import WeightCopy
from treadle.vllm.wire import GENERATE

log = logging.getLogger(__name__)

OURS = "treadle-"
"""How the label of a server's weights starts once a run has replaced them."""
UNTRAINED = "default"
HALF_LOADED = OURS + "loading"
WATCH_SECONDS = 2.0
RESUME_TRIES = 3


def plain_label(label: str | None) -> str:
    return label if label and label.startswith(OURS) else UNTRAINED


class VllmReplica:
    facts: Facts

    def __init__(self, client: VllmClient, expectations: Expectations, latest: Callable[[], WeightCopy | None]) -> None:
        """`latest` gives the whole model that the server should hold, or None for the one that it started with."""
        self.client = client
        self._expectations = expectations
        self._latest = latest
        self.live = 0
        self.fault: str | None = None
        """Why it is out of use."""
        self._control = asyncio.Lock()
        self._nccl = NcclSender(client)
        self._label: str | None = None
        """The weights that it holds. None if we cannot be sure of anything about it."""
        self._adapters: set[str] = set()
        self._asleep = self._paused = False
        self._requests: set[asyncio.Future[Any]] = set()

    async def prepare(self, adapter: WeightCopy | None = None) -> None:
        if self.fault:
            raise ConnectionError(self.fault)
        async with self._control:
            if self.fault:
                raise ConnectionError(self.fault)
            try:
                await self._catch_up(adapter)
            except ConnectionError as error:
                self._give_up(str(error))
                raise

    async def generate(self, body: dict[str, Any], seconds: float) -> Any:
        """Sends a generation request. Call it straight after `prepare`, with no await between them."""
        if not (self.facts.scores_alone and "prompt_logprobs" in body["sampling_params"]):
            return await self._generate(body, seconds)
        async with self._control:
            while self._requests:
                await asyncio.sleep(0.01)
            return await self._generate(body, seconds)

    async def _generate(self, body: dict[str, Any], seconds: float) -> Any:
        request = asyncio.ensure_future(self.client.post(GENERATE, body, seconds))
        self._requests.add(request)
        try:
            await asyncio.wait([request])
            if request.cancelled():
                raise ConnectionError(self.fault)
            return request.result()
        except ConnectionError:
            self.doubt()
            raise
        finally:
            request.cancel()  # vLLM drops a request whose connection closes.
            self._requests.discard(request)

    def doubt(self) -> None:
        """Has the server examined again before it serves, since it may have restarted."""
        self._label = None

    async def unload(self, adapter: WeightCopy) -> None:
        if adapter.name in self._adapters and not self.fault:
            self._adapters.discard(adapter.name)
            try:
                await self.client.post(
                    "/v1/unload_lora_adapter", {"lora_name": adapter.name}, self.client.short_seconds
                )
            except (ConnectionError, Refused) as error:
                log.warning(f"An old adapter was not unloaded. {error}")

    async def sleep(self) -> None:
        """Puts an idle server to sleep at level 1, which keeps its weights in host memory. Level 2 would lose them."""
        async with self._control:
            if self.facts.sleeps and not (self.live or self._asleep or self.fault):
                self._asleep = True
                try:
                    await self.client.post("/sleep?level=1")
                except ConnectionError as error:
                    self._give_up(str(error))

    async def check(self) -> bool:
        """Takes an unhealthy server out of use, and brings a recovered one up to date."""
        try:
            await self.client.check_health()
            if self.fault:
                async with self._control:
                    self.doubt()
                    await self._catch_up(None)
                    self.fault = None
        except (ConnectionError, TreadleError) as error:
            self._give_up(str(error))
        return self.fault is None

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            await self.check()

    async def close(self) -> None:
        """Disconnects, and leaves the server awake, since others may use it after us."""
        async with self._control:
            if self._asleep or self._paused:
                try:
                    await self.client.post("/wake_up", seconds=self.client.short_seconds)
                except (ConnectionError, Refused) as error:
                    log.warning(f"vLLM may be left paused, until it is sent POST /wake_up. {error}")
        self._nccl.close()
        await self.client.close()

    def _give_up(self, fault: str) -> None:
        if self.fault is None and hasattr(self, "facts"):
            log.warning(f"{fault} It is out of use until it recovers.")
        self.fault = fault
        self.doubt()
        self._nccl.close()
        for request in self._requests:
            request.cancel()

    async def _catch_up(self, adapter: WeightCopy | None) -> None:
        if self._label is None:
            await self._examine()
        if self._asleep:
            torch.cuda.empty_cache()  # It maps its memory again, and fails if the learner's allocator still has it.
            await self.client.post("/wake_up")
            self._asleep = False
        model = self._latest()
        if model is not None and self._label != model.name:
            await self._load_model(model)
        elif model is None and self._label != UNTRAINED:
            await self._load_model(None)
        if adapter is not None and adapter.name not in self._adapters:
            place = {"lora_path": str(adapter.folder), "is_3d_lora_weight": adapter.stacked_experts}
            await self._read_folder("/v1/load_lora_adapter", {"lora_name": adapter.name, **place})
            self._adapters.add(adapter.name)

    async def _examine(self) -> None:
        await self.client.check_health()
        self.facts = await self._expectations.read_facts(self.client)
        if (await self.client.get("/is_sleeping"))["is_sleeping"]:  # Or paused, by a run that was killed.
            torch.cuda.empty_cache()
            await self.client.post("/wake_up")
        self._asleep = self._paused = False
        self._adapters = {card["id"] for card in (await self.client.get("/v1/models"))["data"]}
        label = plain_label((await self.client.get("/weight_info"))["weight_version"])
        if label != UNTRAINED and self._latest() is None:
            log.warning(f"vLLM at {self.client.url} holds another run's weights, so it reloads {self.facts.source}.")
            await self._load_model(None)
            label = UNTRAINED
            self._label = None
        if label == UNTRAINED:
            await self._expectations.check_behaviour(self.client, self.facts)
        self._label = label

    async def _load_model(self, model: WeightCopy | None) -> None:
        label = model.name if model else UNTRAINED
        self._label = None
        self._paused = True
        try:
            await self.client.post("/pause?mode=keep&clear_cache=false")
            # If the load breaks off, tokens drawn afterwards carry a label that nobody accepts.
            await self.client.post("/update_weight_version", {"new_version": HALF_LOADED})
            if model is not None and model.tensors and self.facts.nccl:
                await self._nccl.send(model.tensors)
            else:
                path = str(model.folder) if model else self.facts.source
                await self._read_folder(
                    "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}}
                )
            if not (await self.client.post("/reset_prefix_cache?reset_running_requests=true"))["success"]:
                raise TreadleError(f"vLLM at {self.client.url} could not clear its prefix cache for new weights.")
            await self.client.post("/update_weight_version", {"new_version": label})
        finally:
            await self._resume()
        self._label = label

    async def _resume(self) -> None:
        for _ in range(RESUME_TRIES - 1):
            with suppress(ConnectionError, Refused):
                await self.client.post("/resume", seconds=self.client.short_seconds)
                break
        else:
            await self.client.post("/resume", seconds=self.client.short_seconds)
        self._paused = False

    async def _read_folder(self, route: str, body: dict[str, Any]) -> None:
        try:
            await self.client.post(route, body)
        except Refused as error:
            hint = " The server must be able to read vllm.weights_folder, at the same path." if error.status else ""
            raise Refused(f"{error}{hint}", error.status) from error
