"""Runs the decoder over one step's work."""

from collections.abc import Mapping
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from treadle.chat.grammars import Constraint
from treadle.engine.cache.store import KvStore
from treadle.engine.sampling import draw, likeliest, shape_logits, uniforms
from treadle.engine.scheduler import Work
from treadle.engine.sequence import Sequence
from treadle.errors import BadGrammar
from treadle.model.decoder import Decoder
from treadle.model.images import ImagesInBatch
from treadle.model.layers.parts import Adapters, Batch
from treadle.model.layers.routes import Router
from treadle.model.protocol import LanguageModel
from treadle.ops import LowRank, Ops, Rotation, Span
from treadle.ops.recurrence import CachedRecurrence
from treadle.runtime.device import upload

Adapter = Mapping[str, LowRank]

TOP_TILE = 128


def run_step(
    decoder: Decoder, store: KvStore, adapters: Mapping[str | None, Adapter], work: Work
) -> list[tuple[Sequence, int, float]]:
    """Fills the cache for `work`. Returns a token and its log-prob for each sequence that is ready for one."""
    work, spans, router, hidden = _forward(decoder, store, adapters, work)

    ready, last_rows = [], []
    for (sequence, count), span in zip(work, spans, strict=True):
        if sequence.scores_prompt:
            own = hidden[span.start : span.start + count]
            score_prompt(decoder, sequence, own, adapters.get(sequence.params.adapter))
        if sequence.computed + count == len(sequence.tokens) < sequence.request.max_length:
            ready.append(sequence)
            last_rows.append(span.start + count - 1)
    drawn = []
    if ready:
        last = hidden[upload(last_rows, decoder.device)]
        logits = decoder.logits(last, _adapter_runs([(sequence, 1) for sequence in ready], adapters))
        drawn = draw_tokens(decoder.ops, ready, logits, decoder.arch.logit_scale)
    _record_routes(store, work, spans, router)
    return drawn


def check_drafts(
    decoder: Decoder, store: KvStore, adapters: Mapping[str | None, Adapter], sequences: list[Sequence]
) -> dict[Sequence, tuple[list[int], list[float]]]:
    """Each sequence's next tokens and their log-probs: as much of its draft as the draws agree with, and one more."""
    work, spans, router, hidden = _forward(
        decoder, store, adapters, [(each, 1 + len(each.draft)) for each in sequences]
    )
    rows = [(sequence, len(sequence.tokens) + at) for sequence, count in work for at in range(count)]
    randomness = uniforms([sequence.stream for sequence, _ in rows], [position for _, position in rows])
    logits, params = decoder.logits(hidden, _adapter_runs(work, adapters)), [sequence.params for sequence, _ in rows]
    tokens, logprobs = (
        each.tolist() for each in draw(decoder.ops, logits, decoder.arch.logit_scale, params, randomness)
    )
    _record_routes(store, work, spans, router)
    drawn = {}
    for (sequence, count), span in zip(work, spans, strict=True):
        wrong = (at for at, guess in enumerate(sequence.draft) if guess != tokens[span.start + at])
        kept = slice(span.start, span.start + next(wrong, count - 1) + 1)
        drawn[sequence] = tokens[kept], logprobs[kept]
        del sequence.routes[sequence.computed + kept.stop - kept.start :]
    return drawn


def _forward(
    decoder: Decoder, store: KvStore, adapters: Mapping[str | None, Adapter], work: Work
) -> tuple[Work, list[Span], Router, Tensor]:
    work = sorted(work, key=lambda item: (item[0].params.adapter is None, item[0].params.adapter or ""))
    spans, start = [], 0
    for sequence, count in work:
        spans.append(Span(start, count, sequence.slots[: sequence.computed + count]))
        start += count
    router = _router(decoder, work, spans)
    return work, spans, router, decoder(_batch(decoder, store, work, spans, router, _adapter_runs(work, adapters)))


def _record_routes(store: KvStore, work: Work, spans: list[Span], router: Router) -> None:
    if store.routes is not None:
        used = router.used().cpu().numpy().astype(store.routes.dtype)
        for (sequence, count), span in zip(work, spans, strict=True):
            own = store.routes[span.slots[-count:]] = used[span.start : span.start + count]
            sequence.routes[sequence.computed : sequence.computed + count] = list(own)


def draw_tokens(
    ops: Ops, ready: list[Sequence], logits: Tensor, logit_scale: float
) -> list[tuple[Sequence, int, float]]:
    for row, sequence in enumerate(ready):
        if sequence.constraint:
            _constrain(logits[row], sequence, sequence.constraint)
        if count := sequence.params.top_logprobs:
            shaped = shape_logits(logits[[row]], logit_scale, [sequence.params])
            # A step that ran out of memory may have left one for this position.
            sequence.top_logprobs[len(sequence.logprobs) :] = likeliest(shaped, count)
    randomness = uniforms([sequence.stream for sequence in ready], [len(sequence.tokens) for sequence in ready])
    params = [sequence.params for sequence in ready]
    tokens, logprobs = draw(ops, logits, logit_scale, params, randomness, lambda row, kept: ready[row].keep(kept))
    return list(zip(ready, tokens.tolist(), logprobs.tolist(), strict=True))


def _constrain(logits_V: Tensor, sequence: Sequence, constraint: Constraint) -> None:
    try:
        allowed = constraint.allowed(sequence.tokens[len(sequence.request.prompt) :])
    except BadGrammar as error:  # Only this request fails.
        sequence.request.fail(error)
        return
    logits_V[len(allowed) :] = -torch.inf
    logits_V[: len(allowed)].masked_fill_(upload(~allowed, logits_V.device), -torch.inf)


def _router(decoder: Decoder, work: Work, spans: list[Span]) -> Router:
    arch, replayed = decoder.arch, None
    for (sequence, count), span in zip(work, spans, strict=True):
        if known := sequence.routes[sequence.computed : sequence.computed + count]:
            if replayed is None:
                replayed = np.full((spans[-1].start + spans[-1].length, arch.layers, arch.top_k), -1)
            replayed[span.start : span.start + len(known)] = known
    return Router(arch, decoder.device, replayed)


def _batch(
    decoder: Decoder, store: KvStore, work: Work, spans: list[Span], router: Router, adapters: Adapters
) -> Batch:
    store.reserve(max(int(span.slots[-span.length :].max()) for span in spans) + 1)
    arch, device, ops, counts = decoder.arch, decoder.device, decoder.ops, [count for _, count in work]
    tokens = [
        token for sequence, count in work for token in (sequence.tokens[sequence.computed :] + sequence.draft)[:count]
    ]
    positions = [at for sequence, count in work for at in range(sequence.computed, sequence.computed + count)]
    new_slots = upload(np.concatenate([span.slots[-span.length :] for span in spans]), device)
    images, recurrence = ImagesInBatch(arch, decoder.tower, np.array(positions)), None
    for (sequence, _), span in zip(work, spans, strict=True):
        if sequence.params.images:
            rows = np.r_[np.full(sequence.computed, -1), span.start : span.start + span.length]
            images.add(
                sequence.params.images, sequence.request.image_positions, rows, span.slots, sequence.request.scope
            )
    if store.states:
        slots = [sequence.state or 0 for sequence, _ in work]
        recurrence = CachedRecurrence(ops, counts, slots, arch.taps, device, store.states.layers)
    plans = [
        images.seeing_whole(ops.paged_attention(spans, kind.window, arch.attention_scale, device), kind, device)
        for kind in arch.kinds
    ]

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation, sinks: Tensor | None = None) -> Tensor:
        cache = store.layers[store.place_of[layer]]
        q = ops.rope_into_cache(q, k, v, rotation, cache, new_slots)
        return plans[arch.kind_of[layer]](q, cache[0], cache[1], sinks)

    return Batch(
        tokens=upload(tokens, device),
        positions=upload(images.positions, device),
        long=upload(np.repeat([sequence.long for sequence, _ in work], counts), device) if arch.short_until else None,
        attend=attend,
        recurrence=recurrence,
        images=images.features(device, decoder.dtype),
        route=router,
        adapters=adapters,
    )


def _adapter_runs(work: Work, adapters: Mapping[str | None, Adapter]) -> Adapters:
    runs, start = [], 0
    for name, items in groupby(work, key=lambda item: item[0].params.adapter):
        stop = start + sum(count for _, count in items)
        if name in adapters:
            runs.append((slice(start, stop), adapters[name]))
        start = stop
    return runs


def score_prompt(decoder: LanguageModel, sequence: Sequence, hidden: Tensor, adapter: Adapter | None) -> None:
    scored = sequence.request.prompt_logprobs
    assert scored is not None
    targets = sequence.request.prompt[len(scored) : sequence.computed + len(hidden) + 1]
    if targets:
        first = len(scored) - 1 - sequence.computed
        logprobs, _ = decoder.logprobs(
            hidden[first : first + len(targets)],
            upload(targets, decoder.device),
            torch.ones(len(targets), device=decoder.device),
            adapter,
        )
        best = []
        if count := sequence.params.prompt_top_logprobs:
            for tile in hidden[first : first + len(targets)].split(TOP_TILE):
                logits = decoder.logits(tile, [(slice(None), adapter)] if adapter else ()).float()
                best += likeliest(logits * decoder.arch.logit_scale, count)
        scored += logprobs.tolist()  # Only now, so that running out of memory leaves the two lists in step.
        sequence.request.prompt_top_logprobs += best
