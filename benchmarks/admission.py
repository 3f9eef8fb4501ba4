"""Counts the pre-emptions of one rollout, with the real scheduler and no model. It times nothing.

    python benchmarks/admission.py

The cache of 400,000 tokens is what an 8B model has on an 80 GB card. There are 32 prompts of 512 tokens x 8 samples,
with a limit of 16,384. The forecast has seen one earlier rollout.
"""

from types import SimpleNamespace
from unittest import mock

import numpy as np
from harness import print_table

from treadle import SamplingParams
from treadle.engine.cache.pages import PAGE_TOKENS
from treadle.engine.forecast import Demand
from treadle.engine.prefix_cache import PrefixCache
from treadle.engine.request import Request
from treadle.engine.scheduler import Scheduler
from treadle.engine.sequence import Sequence

STOP, MULTI_STEPS = 0, 8


def simulate(lengths, limit, cache_tokens, prompt_tokens=512, group=8, scheduler=None):
    """Returns the scheduler, the decoding steps, and the tokens that were computed more than once."""
    store = SimpleNamespace(
        pages=cache_tokens // PAGE_TOKENS,
        release=lambda: None,
        routes=None,
        states=None,
        finish_copies=lambda: None,
        copy_slots=lambda *_: None,
    )
    chat = SimpleNamespace(locate_images=lambda *_: [], stop_ids=(STOP,), context=2**20)
    scheduler = scheduler or Scheduler(PrefixCache(store, SimpleNamespace(short_until=None, kinds=())), 256, 8192)
    scheduler.cache.clear()
    scheduler.preemptions, ends = 0, {}
    for index, length in enumerate(lengths):
        sequence = Sequence(Request([1 + index // group] * prompt_tokens, SamplingParams(max_tokens=limit), chat))
        scheduler.waiting.append(sequence)
        ends[sequence] = length, 10**6 + index
    steps = repeated = 0
    while scheduler.running or scheduler.waiting:
        work = scheduler.schedule()
        sequences, counts = zip(*work, strict=True)
        decodes = all(sequence.computed + 1 == len(sequence.tokens) for sequence in sequences)
        draws = scheduler.make_room(sequences, MULTI_STEPS) if decodes else [1] * len(work)
        steps += max(draws)
        for sequence, count, drawn in zip(sequences, counts, draws, strict=True):
            repeated += (count - 1) * bool(sequence.logprobs)
            if sequence.computed + count < len(sequence.tokens):
                scheduler.cache.commit(sequence, count)
                continue
            length, token = ends[sequence]
            places = range(len(sequence.logprobs) + 1, len(sequence.logprobs) + 1 + drawn)
            sequence.extend([STOP if at == length else token for at in places], [0.0] * drawn, 0)
            scheduler.cache.commit(sequence, len(sequence.tokens) - 1 - sequence.computed)
            if sequence.finish:
                scheduler.remove(sequence)
                scheduler.forecast.record(len(sequence.logprobs), sequence.finish == "stop")
    return scheduler, steps, repeated


if __name__ == "__main__":
    generator, limit, rows = np.random.default_rng(0), 16384, []
    spreads = {
        "Log-normal, median 4,000": lambda: generator.lognormal(np.log(4000), 0.7, 256).astype(int) + 1,
        "Uniform, 8,192 to 16,384": lambda: generator.integers(limit // 2, limit, 256),
        "All at the limit": lambda: np.full(256, limit + 1),
    }
    for name, spread in spreads.items():
        earlier, lengths = spread(), spread()
        with mock.patch.object(Demand, "add", lambda *_: 0):
            blind = simulate(lengths, limit, 400_000)
        informed = simulate(lengths, limit, 400_000, scheduler=simulate(earlier, limit, 400_000)[0])
        for kind, (scheduler, steps, repeated) in (("While pages are free", blind), ("By the forecast", informed)):
            rows.append([name, kind, scheduler.preemptions, f"{repeated:,}", f"{steps:,}"])
    print_table(["Answers", "Admission", "Pre-emptions", "Tokens computed again", "Steps"], rows)
