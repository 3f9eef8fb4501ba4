"""Decodes several tokens for every running sequence, with one wait for the device at the end.

All that a step reads and writes lies in tensors that never move, and the step advances them itself. So it can be a CUDA
graph, replayed for each token. What a sequence draws after its stop token is thrown away.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from treadle.engine.adapter_slots import MOST_ADAPTERS, AdapterSlots
from treadle.engine.cache.pages import PAGE_TOKENS, pages_for
from treadle.engine.cache.store import KvStore
from treadle.engine.graphs import Graphs
from treadle.engine.sampling import choices, scales, truncates, uniforms
from treadle.engine.scheduler import Work
from treadle.engine.sequence import Sequence
from treadle.model.decoder import Decoder
from treadle.model.images import position_shift
from treadle.model.layers.parts import Adapters, Batch
from treadle.model.layers.routes import Router
from treadle.ops import Decoding, LowRank
from treadle.ops.layouts import DecodingStates, Recurrence
from treadle.runtime.device import upload

MOST_STEPS = 32
SHORT_CONTEXT = 512

Drawn = list[tuple[list[int], list[float]]]
"""For each sequence, its new tokens and their log-probs."""


def bucket(rows: int) -> int:
    """The next power of two, or from 32 on one and a half times a power of two."""
    power = 1 << (rows - 1).bit_length()
    return power * 3 // 4 if 32 < rows <= power * 3 // 4 else power


def length_bucket(tokens: int) -> int:
    """Coarse, since each needs graphs of its own."""
    longest = SHORT_CONTEXT
    while longest < tokens:
        longest *= 4
    return longest


def only_decodes(work: Work) -> bool:
    """Whether each sequence needs just its next token, in a way that the sampling kernel knows."""
    return all(
        count == 1
        and sequence.computed + 1 == len(sequence.tokens) < sequence.request.max_length
        and len(sequence.routes) <= sequence.computed
        and sequence.keys(sequence.computed, sequence.computed + 1)[0] >= 0  # It is no part of an image.
        and not (sequence.scores_prompt or sequence.params.top_logprobs or truncates(sequence.params))
        and sequence.constraint is None
        for sequence, count in work
    )


class Burst:
    def __init__(self, decoder: Decoder, store: KvStore, sequences: int, context: int) -> None:
        self.decoder, self._store, rows, arch = decoder, store, bucket(sequences), decoder.arch
        zeros = partial(torch.zeros, dtype=torch.int64, device=decoder.device)
        self._pages, self._step = zeros(rows, pages_for(context), dtype=torch.int32), zeros(1)
        self._rows, self._how = zeros(5, rows), zeros(rows)
        self._tokens, self._positions, self._limits, self._states, self._rope_shifts = self._rows
        self._in_earnest = zeros(1, dtype=torch.bool)
        """A graph is tried out by running its step. Keys can be written twice, but a state must move on only once."""
        self._scales, self._randomness = (
            zeros(rows, dtype=torch.float32),
            zeros(MOST_STEPS, rows, 2, dtype=torch.float64),
        )
        self._drawn, self._logprobs = zeros(MOST_STEPS, rows), zeros(MOST_STEPS, rows, dtype=torch.float32)
        self._routes = zeros(MOST_STEPS, rows, arch.layers, arch.top_k)
        self._slots, self.graphs = AdapterSlots(rows, decoder.device), Graphs(decoder.device)

    def run(
        self, sequences: list[Sequence], steps: list[int], adapters: Mapping[str | None, Mapping[str, LowRank]]
    ) -> Drawn | None:
        """Each sequence has pages for its own number of steps. None if the adapters do not allow a burst."""
        live, rows = len(sequences), bucket(len(sequences))
        names = [sequence.params.adapter for sequence in sequences]
        used = {name: adapters[name] for name in names if name is not None and name in adapters}
        if len(used) > MOST_ADAPTERS or (slots := self._slots.load(used, names)) is None:
            return None
        start = partial(self._start, sequences, steps, rows)
        longest = length_bucket(max(sequence.computed for sequence in sequences) + max(steps))
        # An adapter that every row uses needs no gate, which saves a launch for each product.
        scale = slots[0].scale if slots and len(set(names)) == 1 else None
        eager = partial(self._one_step, rows, longest, [(slice(None), slot.updates(rows, scale)) for slot in slots])
        step = self.graphs.get((rows, longest, scale, *slots), eager, start, lambda: self._logprobs[0, :live].clone())
        start()
        self._in_earnest.fill_(True)
        for _ in range(max(steps)):
            step()

        tokens, logprobs = (each[: max(steps), :live].T.tolist() for each in (self._drawn, self._logprobs))
        if self._store.routes is not None:
            routes = self._routes[: max(steps), :live].cpu().numpy().astype(self._store.routes.dtype)
            for row, (sequence, count) in enumerate(zip(sequences, steps, strict=True)):
                self._store.routes[sequence.slots[sequence.computed :][:count]] = routes[:count, row]
                sequence.routes += list(routes[:count, row])
        return [(tokens[row][:count], logprobs[row][:count]) for row, count in enumerate(steps)]

    def _start(self, sequences: list[Sequence], steps: list[int], rows: int) -> None:
        live, params, device = len(sequences), [sequence.params for sequence in sequences], self.decoder.device
        pages = np.zeros((live, max(len(sequence.pages) for sequence in sequences)), np.int32)
        for row, sequence in zip(pages, sequences, strict=True):
            row[: len(sequence.pages)] = [page.index for page in sequence.pages]
        state = np.zeros((5, rows), np.int64)  # A row that only fills the bucket has a limit of 0.
        shift = partial(position_shift, self.decoder.arch, self.decoder.tower)
        for at, (each, count) in enumerate(zip(sequences, steps, strict=True)):
            state[:, at] = (
                each.tokens[-1],
                each.computed,
                each.computed + count,
                each.state or 0,
                shift(each.params.images),
            )
        streams = np.tile(np.array([sequence.stream for sequence in sequences], np.uint64), MOST_STEPS)
        randomness = uniforms(streams, (state[1, :live] + 1 + np.arange(MOST_STEPS)[:, None]).ravel())

        self._pages[:live, : pages.shape[1]] = upload(pages, device)
        self._rows[:, :rows] = upload(state, device)
        self._randomness[:, :live] = upload(randomness, device).view(MOST_STEPS, live, 2)
        self._scales[:live], self._how[:live] = (
            scales(self.decoder.arch.logit_scale, params, device),
            choices(params, device),
        )
        self._step.zero_()
        self._in_earnest.zero_()
        self._logprobs.fill_(torch.nan)  # What a step fails to write must not pass for its result.

    def _one_step(self, rows: int, longest: int, adapters: Adapters) -> None:
        decoder, arch, tokens, positions = self.decoder, self.decoder.arch, self._tokens[:rows], self._positions[:rows]
        active, router = positions < self._limits[:rows], Router(arch, decoder.device, None)
        state = Decoding(
            pages=self._pages[:rows],
            page_tokens=PAGE_TOKENS,
            positions=positions,
            active=active,
            longest=longest,
            anchor=self._store.anchor,
            shifts=self._store.shifts,
        )
        batch = Batch(
            tokens=tokens,
            positions=positions + self._rope_shifts[:rows] if decoder.tower else positions,
            long=positions >= arch.short_until if arch.short_until else None,
            attend=decoder.ops.decoding_attention(state, arch.windows, arch.attention_scale),
            recurrence=self._recurrence(active),
            route=router,
            adapters=adapters,
        )
        hidden = decoder(batch)
        randomness = self._randomness[:, :rows].index_select(0, self._step)[0]
        drawn, logprobs = decoder.ops.draw(
            decoder.logits(hidden, adapters), self._scales[:rows], self._how[:rows], randomness
        )
        self._drawn[:, :rows].index_copy_(0, self._step, drawn[None])
        self._logprobs[:, :rows].index_copy_(0, self._step, logprobs[None])
        if arch.experts:
            self._routes[:, :rows].index_copy_(0, self._step, router.used()[None])
        tokens.copy_(drawn)
        positions.add_(active)
        self._step.add_(1)

    def _recurrence(self, active: Tensor) -> Recurrence | None:
        if (store := self._store.states) is None:
            return None
        slots, writes, taps = self._states[: len(active)], active & self._in_earnest, self.decoder.arch.taps
        states = DecodingStates(slots=slots, writes=writes, taps=taps, anchor=store.anchor, shifts=store.shifts)
        return self.decoder.ops.decoding_recurrence(states)
