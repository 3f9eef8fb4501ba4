"""The decoder's engine: continuous batching over a paged cache."""

import math
import sys

import torch

from treadle.engine.base import FEWEST_PREFILL_TOKENS, BaseEngine
from treadle.engine.burst import MOST_STEPS, Burst, Drawn, only_decodes
from treadle.engine.cache.pages import PAGE_TOKENS, pages_for
from treadle.engine.cache.store import KvStore
from treadle.engine.config import EngineConfig, prefill_chunk
from treadle.engine.drafts import Drafter
from treadle.engine.prefix_cache import PrefixCache
from treadle.engine.runner import check_drafts, run_step
from treadle.engine.scheduler import Scheduler
from treadle.engine.sequence import Request, Sequence
from treadle.errors import ExceedsCache, TreadleError
from treadle.model.decoder import Decoder
from treadle.model.loading import Model
from treadle.runtime.device import is_card, make_current, return_memory

GRAPH_STEPS = 6


class Engine(BaseEngine[Decoder]):
    def __init__(self, model: Model, config: EngineConfig, lends: bool = False) -> None:
        assert isinstance(model.decoder, Decoder)
        super().__init__(model.decoder, config)
        self.decoder.prepare()
        self.store = KvStore(self.decoder, config, model.chat, lends)
        self.cache = PrefixCache(self.store, self.decoder.arch)
        prefill = prefill_chunk(config, is_card(self.decoder.device))
        self.scheduler = Scheduler(self.cache, config.max_sequences, prefill)
        self._context, self._lends, self._lent = model.chat.context, lends, lends
        self._most_pages = self._most_states = sys.maxsize  # Lowered for good whenever memory runs out.
        self.burst: Burst | None = None
        if config.speculate and self.store.states:
            raise TreadleError(
                "engine.speculate is set, but this model's recurrent layers cannot take a wrong guess back."
            )
        self._drafter = Drafter() if config.speculate else None

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def check(self, request: Request) -> None:
        super().check(request)
        if (pages := pages_for(request.max_length)) > self.store.pages:
            room = self.store.pages * PAGE_TOKENS
            raise ExceedsCache(
                f"A sequence of {request.max_length} tokens exceeds the KV cache of {room}. "
                f"Raise engine.cache_mb to {math.ceil(pages * self.store.page_bytes / 2**20)} or lower max_tokens.",
                room,
            )

    def add(self, request: Request) -> None:
        if self._lent:  # Copies of the weights and the optimizer's state may have come since the last measure.
            self._lent = False
            self.store.measure()
            self._limit_states()
            self.cache.resize(min(self.store.pages, self._most_pages))
        try:
            self.check(request)
        except TreadleError as refusal:
            request.fail(refusal)
        else:
            self.cache.resize(max(self.cache.pool.size, pages_for(request.max_length)))
            self.scheduler.waiting.extend(request.sequences())

    @torch.inference_mode()
    def step(self) -> None:
        make_current(self.decoder.device)
        preemptions, work = self.scheduler.preemptions, self.scheduler.schedule()
        self.counts["preemptions"] += self.scheduler.preemptions - preemptions
        if not work or (only_decodes(work) and self._run_ahead([sequence for sequence, _ in work])):
            return
        drawn = run_step(self.decoder, self.store, self.adapters, work)
        for sequence, count in work:
            self.cache.commit(sequence, count)
            self.computed_tokens += count
        self.counts["drawn"] += len(drawn)
        self._append(drawn)
        self._deliver([sequence for sequence, _ in work])

    def shrink(self) -> bool:
        scheduler, pages, prefill = self.scheduler, self.cache.pool.size, self.scheduler.prefill_tokens
        longest = max((pages_for(sequence.request.max_length) for sequence in self._sequences()), default=1)
        self._most_pages = min(pages, max(pages * 3 // 4, longest))
        scheduler.prefill_tokens = min(prefill, max(prefill // 2, FEWEST_PREFILL_TOKENS))
        for sequence in scheduler.running[::-1]:
            scheduler.restart(sequence)
        self.cache.clear()
        slots = self.cache.slots.size
        self._most_states = min(slots, max(slots * 3 // 4, 1))
        self._limit_states()
        self.cache.resize(self._most_pages)
        return_memory(self.decoder.device)
        return (self._most_pages, scheduler.prefill_tokens, self._most_states) != (pages, prefill, slots)

    def _limit_states(self) -> None:
        if states := self.store.states:
            states.slots = min(states.slots, self._most_states)

    def _run_ahead(self, sequences: list[Sequence]) -> bool:
        """Draws several tokens for each sequence at once, if there is a way."""
        drafts = self._drafter.drafts(sequences) if self._drafter else []
        # A step that checks guesses is no graph, so on a card it must be worth several that are.
        worth = GRAPH_STEPS * len(sequences) if self.decoder.ops.graphs else 1
        if sum(map(len, drafts)) >= worth:
            return self._check_drafts(sequences, drafts)
        return self.decoder.ops.graphs and self._run_burst(sequences)

    def _check_drafts(self, sequences: list[Sequence], drafts: list[list[int]]) -> bool:
        room = self.scheduler.make_room(sequences, 1 + max(map(len, drafts)))
        try:
            for sequence, draft, steps in zip(sequences, drafts, room, strict=True):
                sequence.draft = draft[: steps - 1]
            drawn = check_drafts(self.decoder, self.store, self.adapters, sequences)
            self.counts["guessed"] += sum(len(sequence.draft) for sequence in sequences)
        finally:
            for sequence in sequences:
                sequence.draft = []
        self.counts["guessed_right"] += self._take(sequences, [drawn[each] for each in sequences]) - len(sequences)
        return True

    def _run_burst(self, sequences: list[Sequence]) -> bool:
        if self.burst is None or self.burst.decoder is not self.decoder:  # The first whole model goes into a copy.
            self.burst = Burst(self.decoder, self.store, self.scheduler.max_sequences, self._context)
        # A sequence that ends keeps its place until the burst does, so bursts are short while others wait for one.
        steps = self.scheduler.make_room(sequences, MOST_STEPS // 4 if self.scheduler.waiting else MOST_STEPS)
        self.store.reserve(self.cache.pool.touched * PAGE_TOKENS)
        if (drawn := self.burst.run(sequences, steps, self.adapters)) is None:
            return False
        self.counts["in_graphs"] += self._take(sequences, drawn) * self.burst.graphs.enabled
        return True

    def _take(self, sequences: list[Sequence], drawn: Drawn) -> int:
        """Appends each sequence's tokens up to its end. Returns how many that made in all."""
        before = self.counts["drawn"]
        for sequence, (tokens, logprobs) in zip(sequences, drawn, strict=True):
            if math.isfinite(sum(logprobs)) and not (sequence.params.stop or sequence.request.on_token):
                sequence.extend(tokens, logprobs, self.versions[sequence.params.adapter])
            else:
                for token, logprob in zip(tokens, logprobs, strict=True):
                    self._append([(sequence, token, logprob)])
                    if sequence.request.future.done() or sequence.finish_reason():
                        break
            count = len(sequence.tokens) - 1 - sequence.computed
            sequence.state_is_ahead = count < len(tokens)
            self.cache.commit(sequence, count)
            self.computed_tokens += count
            self.counts["drawn"] += count
        self._deliver(sequences)
        return self.counts["drawn"] - before

    def _deliver(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if sequence.computed >= len(sequence.request.prompt) and (finish := sequence.finish_reason()):
                self.scheduler.remove(sequence)
                if self._drafter:
                    self._drafter.remember(sequence)
                self.scheduler.forecast.record(len(sequence.logprobs), finish == "stop")
                sequence.request.deliver(sequence.index, sequence.to_sample(finish))

    def _sequences(self) -> list[Sequence]:
        return [*self.scheduler.running, *self.scheduler.waiting]

    def _forget(self, adapters: list[str | None]) -> None:
        for name in adapters:
            self.cache.forget(name)
        # An answer under way keeps its old keys and values. One not yet begun must not: its tokens would claim the
        # new version alone.
        for sequence in self.scheduler.running[::-1]:
            if sequence.params.adapter in adapters and not sequence.logprobs:
                self.scheduler.restart(sequence)
                sequence.forget_routes()

    def release_memory(self) -> None:
        if not self.busy:
            self.cache.clear()
            self._lent = self._lends

    def abort(self, error: BaseException) -> None:
        for sequence in list(self.scheduler.running):
            self.scheduler.restart(sequence)
        while self.scheduler.waiting:
            self.scheduler.waiting.pop().request.fail(error)
        self.release_memory()
