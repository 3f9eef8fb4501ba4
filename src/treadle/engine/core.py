"""The decoder's engine: continuous batching over a paged cache."""

import math

import torch

from treadle.engine.base import BaseEngine
from treadle.engine.config import EngineConfig
from treadle.engine.kv import KvStore
from treadle.engine.pages import PAGE_TOKENS, PagePool, pages_for
from treadle.engine.runner import run_step
from treadle.engine.scheduler import Scheduler
from treadle.engine.sequence import Request, Sequence
from treadle.errors import TreadleError
from treadle.model.decoder import Decoder
from treadle.model.loading import Model


class Engine(BaseEngine[Decoder]):
    def __init__(self, model: Model, config: EngineConfig) -> None:
        assert isinstance(model.decoder, Decoder)
        super().__init__(model.decoder, config)
        self.decoder.prepare()
        self.store = KvStore(self.decoder, config, model.chat)
        self.pool = PagePool(self.store.pages)
        self.scheduler = Scheduler(config, self.pool, self.store)

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def check(self, request: Request) -> None:
        super().check(request)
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
        self._append(drawn)
        for sequence, _ in work:
            if sequence.computed >= len(sequence.request.prompt) and (finish := sequence.finish_reason()):
                self.scheduler.remove(sequence)
                sequence.request.deliver(sequence.index, sequence.to_sample(finish))

    def _sequences(self) -> list[Sequence]:
        return [*self.scheduler.running, *self.scheduler.waiting]

    def _forget(self, adapters: list[str | None]) -> None:
        for name in adapters:
            self.pool.forget(name)
        # An answer under way keeps its old keys and values. One not yet begun must not: its tokens would claim the
        # new version alone.
        for sequence in self.scheduler.running[::-1]:
            if sequence.params.adapter in adapters and not sequence.logprobs:
                self.scheduler.restart(sequence)
                sequence.forget_routes()

    def release_memory(self) -> None:
        if not self.busy:
            self.pool.forget_all()
            self.store.release()

    def abort(self, error: BaseException) -> None:
        for sequence in list(self.scheduler.running):
            self.scheduler.restart(sequence)
        while self.scheduler.waiting:
            self.scheduler.waiting.pop().request.fail(error)
        self.release_memory()
