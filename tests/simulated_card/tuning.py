"""Triton's autotuner, and what else fla's kernels need to run in the interpreter."""

import sys

import triton.language as tl
from triton.runtime.autotuner import Autotuner

from simulated_card.card import checking


def install(patch):
    """Nothing can be timed, so the tuner takes its first configuration. `card.timed` lists what it would have run."""
    run = Autotuner.run

    def bench(tuner, *arguments, config, **options):
        checking().timed.append((tuner.base_fn.__name__, config, (tuner.nargs | options).get("T")))
        return [1.0, 1.0, 1.0]

    seen = set()

    def run_from_cold(tuner, *arguments, **options):
        if tuner not in seen:
            seen.add(tuner)
            patch.setattr(tuner, "cache", {})
            patch.setattr(sys.modules[tuner.base_fn.__module__], "range", _range, raising=False)
        return run(tuner, *arguments, **options)

    patch.setattr(Autotuner, "_bench", bench)
    patch.setattr(Autotuner, "run", run_from_cold)


class _Index(int):
    """When it is compiled, a loop's variable is a tensor. In the interpreter it is a plain integer."""

    def to(self, dtype):
        return tl.full((), int(self), dtype)


def _range(*bounds):
    return map(_Index, range(*bounds))
