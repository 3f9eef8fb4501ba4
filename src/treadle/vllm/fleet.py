"""The policy, and the servers that sample from it. All of it runs on the sampler's event loop."""

import asyncio
import functools
import logging
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from treadle.chat import Chat
from treadle.errors import ExceedsCache, TreadleError, suggest
from treadle.types import DEFAULT_ADAPTER, Sample, SamplingParams, derive_seed
from treadle.vllm.balancer import Balancer, group_of
from treadle.vllm.checks import Expectations
from treadle.vllm.client import Refused, VllmClient
from treadle.vllm.replica import UNTRAINED, VllmReplica, plain_label
from treadle.vllm.snapshots import WeightCopy
from treadle.vllm.wire import read_sample, request_body

TRIES = 3


class Fleet:
    """The vLLM replicas of one sampler, and the weights that they should hold."""

    def __init__(self, chat: Chat, clients: Sequence[VllmClient], expectations: Expectations, seconds: float) -> None:
        self._chat = chat
        self._seconds = seconds
        self.replicas = [VllmReplica(client, expectations, lambda: self._models[-1]) for client in clients]
        self.versions = {DEFAULT_ADAPTER: 0}
        self._balancer = Balancer(len(clients))
        self._models: list[WeightCopy | None] = [None]
        """Every whole model that was published. Only the last still has its tensors."""
        self._adapters: dict[str, WeightCopy] = {}
        self._retired: set[WeightCopy] = set()
        self._watchers: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        for outcome in await asyncio.gather(*(each.prepare() for each in self.replicas), return_exceptions=True):
            if isinstance(outcome, ConnectionError):
                raise TreadleError(f"A server is not ready. {outcome}") from outcome
            if outcome is not None:
                raise outcome
        self._watchers = [asyncio.create_task(replica.watch()) for replica in self.replicas]

    async def sample(self, prompt: list[int], params: SamplingParams, scope: str) -> list[Sample]:
        group = group_of(prompt, params)
        seeded = replace(params, seed=secrets.randbits(63)) if params.seed is None else params
        return await self._balancer.run(group, lambda at: self._sample_on(self.replicas[at], prompt, seeded, scope))

    async def publish_model(self, name: str, model: WeightCopy) -> None:
        old = self._models[-1]
        self._models.append(model)
        try:
            await self._prepare_all(None)
        except BaseException:
            self._models.append(old)
            model.delete()
            raise
        if old is not None:
            old.delete()
        await self._replace_adapter(name, None)
        self.versions[name] = model.version

    async def publish_adapter(self, name: str, adapter: WeightCopy) -> None:
        try:
            await self._prepare_all(adapter)
        except BaseException:
            self._retired.add(adapter)
            await self._sweep()
            raise
        self.versions[name] = adapter.version
        await self._replace_adapter(name, adapter)

    async def remove_adapter(self, name: str) -> None:
        self.versions.pop(name, None)
        await self._replace_adapter(name, None)

    async def in_use(self, name: str) -> WeightCopy | None:
        """What requests for this adapter ask for. A reply that names other weights is never accepted."""
        return self._adapters.get(name) or self._models[-1]

    async def sleep(self) -> None:
        await asyncio.gather(*(replica.sleep() for replica in self.replicas))

    async def healthy(self) -> bool:
        return any(await asyncio.gather(*(replica.check() for replica in self.replicas)))

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        adapters = (*self._adapters.values(), *self._retired)
        await asyncio.gather(*(replica.unload(adapter) for replica in self.replicas for adapter in adapters))
        await asyncio.gather(*(replica.close() for replica in self.replicas))

    async def _prepare_all(self, adapter: WeightCopy | None) -> None:
        """Brings every replica up to date. One that is down catches up when it is back."""
        outcomes = await asyncio.gather(*(each.prepare(adapter) for each in self.replicas), return_exceptions=True)
        for outcome in outcomes:
            if outcome is not None and not isinstance(outcome, ConnectionError):
                raise outcome
        if None not in outcomes:
            raise TreadleError(f"No sampler is left. The last one failed with: {outcomes[-1]}") from outcomes[-1]

    async def _replace_adapter(self, name: str, adapter: WeightCopy | None) -> None:
        if old := self._adapters.pop(name, None):
            self._retired.add(old)
        if adapter is not None:
            self._adapters[name] = adapter
        await self._sweep()

    async def _sweep(self) -> None:
        """Deletes the retired adapters that no request uses. Until then, vLLM may read their files again."""
        unused = {adapter for adapter in self._retired if not adapter.users}
        self._retired -= unused
        for adapter in unused:
            await asyncio.gather(*(replica.unload(adapter) for replica in self.replicas))
            adapter.delete()

    async def _sample_on(
        self, replica: VllmReplica, prompt: list[int], params: SamplingParams, scope: str
    ) -> list[Sample]:
        if params.adapter is not None and params.adapter not in self.versions:
            hint = suggest(params.adapter, self.versions)
            raise TreadleError(f"No weights were published as {params.adapter!r}. {hint}")
        if replica.facts.greedy_only and params.temperature and params.max_tokens > 1:
            raise TreadleError("On a CPU, vLLM's speculative decoding is right only at temperature 0. Turn it off.")
        context = replica.facts.context
        if len(prompt) > context:
            raise ExceedsCache(f"The prompt has {len(prompt)} tokens, but vLLM's max_model_len is {context}.", context)
        if context < min(len(prompt) + params.max_tokens, self._chat.context):
            _warn_of_cuts(context)
        params = replace(params, max_tokens=min(params.max_tokens, context - len(prompt)))
        adapter = None if params.adapter is None else self._adapters.get(params.adapter)
        replica.live += 1
        if adapter:
            adapter.users += 1
        try:
            draw = partial(self._draw, replica, adapter, prompt, scope)
            samples = await self._draw_all(draw, params, replica.facts.batch)
            if not params.prompt_logprobs:
                return samples
            # A request of its own, since one that scores its prompt gets nothing from the prefix cache.
            (scored,) = await draw(replace(params, n=1, max_tokens=0))
            scores, tops = scored.prompt_logprobs, scored.prompt_top_logprobs
            return [replace(sample, prompt_logprobs=scores, prompt_top_logprobs=tops) for sample in samples]
        finally:
            replica.live -= 1
            if adapter:
                adapter.users -= 1

    async def _draw_all(
        self, draw: Callable[[SamplingParams], Awaitable[list[Sample]]], params: SamplingParams, batch: int
    ) -> list[Sample]:
        if not params.max_tokens:
            return [Sample(tokens=[], logprobs=[], versions=[], finish="length") for _ in range(params.n)]
        params = replace(params, prompt_logprobs=False, prompt_top_logprobs=0)
        first = params.first_index
        samples: list[Sample] = []
        for start in range(0, params.n, batch):
            samples += await draw(replace(params, n=min(batch, params.n - start), first_index=first + start))
        for index in range(params.n):
            seeds = [derive_seed(str(params.seed), "again", attempt) for attempt in range(TRIES)]
            while max(samples[index].tokens) >= self._chat.vocab_size:
                if not seeds:
                    raise TreadleError(
                        "vLLM keeps drawing head rows that are not tokens. Turn off speculative decoding."
                    )
                (samples[index],) = await draw(replace(params, n=1, first_index=first + index, seed=seeds.pop()))
        return samples

    async def _draw(
        self, replica: VllmReplica, adapter: WeightCopy | None, prompt: list[int], scope: str, params: SamplingParams
    ) -> list[Sample]:
        """Sends one request, and again if the reply shows that the server has restarted and lost the policy."""
        for _ in range(TRIES):
            since = len(self._models) - 1
            await replica.prepare(adapter)
            model = adapter.name if adapter else replica.facts.model
            body = request_body(self._chat, model, prompt, params, scope=scope, banned=replica.facts.banned)
            try:
                reply = await replica.generate(body, self._seconds)
            except Refused as error:
                if error.status != 404:
                    raise
            else:
                known = {m.name if m else UNTRAINED: m.version if m else 0 for m in self._models[since:]}
                choices = sorted(reply["choices"], key=lambda choice: choice["index"])
                labels = [_labels(choice) for choice in choices]
                whole = len(choices) == params.n and all(c["finish_reason"] in ("stop", "length") for c in choices)
                if whole and all(label in known for each in labels for label in each):
                    versions = [[adapter.version if adapter else known[label] for label in each] for each in labels]
                    pairs = zip(choices, versions, strict=True)
                    return [read_sample(self._chat, prompt, params, reply, *pair) for pair in pairs]
            replica.doubt()
        raise TreadleError(f"vLLM at {replica.client.url} keeps losing this run's weights. Is another run using it?")


def _labels(choice: dict[str, Any]) -> list[str]:
    spans = choice.get("weight_versions") or ()
    return [plain_label(span["version"]) for span in spans for _ in range(span["start"], span["end"])]


@functools.cache
def _warn_of_cuts(context: int) -> None:
    logging.getLogger(__name__).warning("Sequences are cut at %d tokens, which is vLLM's max_model_len.", context)
