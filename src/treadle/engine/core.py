"""The engine as a plain state machine: add requests, call `step`. It knows nothing of threads."""

import math

import torch

from treadle.device import choose_dtype
from treadle.engine.config import EngineConfig
from treadle.engine.kv import KvStore
from treadle.engine.pages import PAGE_TOKENS, PagePool, pages_for
from treadle.engine.runner import run_step
from treadle.engine.scheduler import Scheduler
from treadle.engine.sequence import Request
from treadle.errors import Diverged, TreadleError, suggest
from treadle.model.loading import Model
from treadle.model.lora import Adapter
from treadle.model.weights import check_complete, checkpoint_views, clone_decoder, fill
from treadle.ops import LowRank
from treadle.types import DEFAULT_ADAPTER, Weights


class Engine:
    def __init__(self, model: Model, config: EngineConfig) -> None:
        self.decoder, self._owns_decoder = model.decoder, False
        if config.dtype != "auto" and (dtype := choose_dtype(config.dtype, self.decoder.device)) != self.decoder.dtype:
            self.decoder = clone_decoder(self.decoder, dtype)
        self.decoder.prepare()
        self.store = KvStore(self.decoder, config, model.chat)
        self.pool = PagePool(self.store.pages)
        self.scheduler = Scheduler(config, self.pool, self.store)
        self.adapters: dict[str | None, dict[str, LowRank]] = {}
        self.versions: dict[str | None, int] = {None: 0, DEFAULT_ADAPTER: 0}
        self.computed_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def check(self, request: Request) -> None:
        """Refuses a request that could never run, so that none fails once it is accepted."""
        prompt, chat, adapter = request.prompt, request.chat, request.params.adapter
        if not prompt:
            raise TreadleError("The prompt has no tokens.")
        if min(prompt) < 0 or max(prompt) >= chat.vocab_size:
            raise TreadleError(f"The prompt has token ids outside the vocabulary of {chat.vocab_size}.")
        if len(prompt) > chat.context:
            raise TreadleError(f"The prompt has {len(prompt)} tokens, but the model's context is {chat.context}.")
        if (routes := request.params.prompt_routes) is not None:
            fault = chat.routing.fault(routes, min(len(routes), len(prompt))) if chat.routing else "it has no experts"
            if fault:
                raise TreadleError(f"The model cannot use prompt_routes: {fault}.")
        if adapter not in self.versions:
            known = [name for name in self.versions if name is not None]
            raise TreadleError(f"No weights were published as {adapter!r}. {suggest(str(adapter), known)}")
        if (pages := pages_for(request.max_length)) > self.pool.size:
            raise TreadleError(
                f"A sequence of {request.max_length} tokens exceeds the KV cache of {self.pool.size * PAGE_TOKENS}. "
                f"Raise engine.cache_mb to {math.ceil(pages * self.store.page_bytes / 2**20)} or lower max_tokens."
            )

    def add(self, request: Request) -> None:
        self.scheduler.waiting.extend(request.sequences())

    @torch.inference_mode()
    def step(self) -> None:
        work = self.scheduler.schedule()
        if not work:
            return
        drawn = run_step(self.decoder, self.store, self.adapters, work)
        for sequence, count in work:
            self.scheduler.mark_computed(sequence, count)
            self.computed_tokens += count
        for sequence, token, logprob in drawn:
            if math.isfinite(logprob):
                sequence.append(token, logprob, self.versions[sequence.params.adapter])
            else:  # Only this request fails: the others in the batch may have healthy adapters.
                sequence.request.fail(Diverged("The logits are not finite. If training diverged, lower optimizer.lr."))
        for sequence, _ in work:
            if sequence.computed >= len(sequence.request.prompt) and (finish := sequence.finish_reason()):
                self.scheduler.remove(sequence)
                sequence.request.deliver(sequence.index, sequence.to_sample(finish))

    def update_weights(self, weights: Weights) -> None:
        changed: list[str | None] = [weights.adapter]
        if weights.lora_alpha is None:
            check_complete(checkpoint_views(self.decoder), weights.tensors, "The published model")
            if not self._owns_decoder:
                self.decoder, self._owns_decoder = clone_decoder(self.decoder), True
            fill(checkpoint_views(self.decoder), weights.tensors.items(), "The published model")
            self.adapters.pop(weights.adapter, None)
            self.versions[None] = weights.version
            changed += self.versions
        else:
            adapter = Adapter.from_peft(self.decoder, weights.tensors, weights.lora_alpha, self.decoder.dtype)
            self.adapters[weights.adapter] = adapter.for_sampling(self.decoder)
        self.versions[weights.adapter] = weights.version
        for name in changed:
            self.pool.forget(name)
        # An answer under way keeps its old keys and values. One not yet begun must not: its tokens would claim the
        # new version alone.
        for sequence in self.scheduler.running[::-1]:
            if sequence.params.adapter in changed and not sequence.logprobs:
                self.scheduler.restart(sequence)
                sequence.forget_routes()

    def remove_adapter(self, name: str) -> None:
        for sequence in (*self.scheduler.running, *self.scheduler.waiting):
            if sequence.params.adapter == name:
                sequence.request.fail(TreadleError(f"The adapter {name!r} was removed."))
        self.adapters.pop(name, None)
        self.versions.pop(name, None)
        self.pool.forget(name)

    def release_memory(self) -> None:
        if not self.busy:
            self.pool.forget_all()
            self.store.release()

    def abort(self, error: BaseException) -> None:
        """Fails every request, and clears a cache that may be half written."""
        for sequence in list(self.scheduler.running):
            self.scheduler.restart(sequence)
        while self.scheduler.waiting:
            self.scheduler.waiting.pop().request.fail(error)
        self.release_memory()
