"""The gated delta rule in chunks on tensor cores, by the kernels of `fla-core`."""

from functools import partial

import numpy as np
import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor

from treadle.ops.gpu.fla_tuning import shorten_tuning
from treadle.ops.gpu.fused import FusedOps
from treadle.ops.layouts import DeltaInputs, TokenRuns
from treadle.ops.reference import Ops
from treadle.runtime.cards import Card
from treadle.runtime.device import upload

CHUNK = 64
LONG_RUN = 64
"""A step that samples takes the chunked kernels only if its runs are this long on average."""
TUNING_RUNS = [1024] * 4
"""fla times its kernels on the first pass that it sees, and keeps the choice for every length. This is that pass."""


class FlaOps(FusedOps):
    """`FusedOps`, with fla's kernels for long runs of the gated delta rule."""

    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self.name = "fla"

    def tune_delta(self, sizes: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> None:
        shorten_tuning()
        key_heads, heads, depth, width = sizes
        tokens = sum(TUNING_RUNS)
        full = partial(torch.full, device=device, requires_grad=True)
        inputs = DeltaInputs(
            q=full((tokens, key_heads, depth), 1.0, dtype=dtype),
            k=full((tokens, key_heads, depth), 1.0, dtype=dtype),
            v=full((tokens, heads, width), 1.0, dtype=dtype),
            log_decay=full((tokens, heads), -0.1),
            beta=full((tokens, heads), 0.5),
        )
        states = full((len(TUNING_RUNS), heads, depth, width), 0.0)
        with torch.enable_grad():
            out, last = self.gated_delta(inputs, TokenRuns.of(TUNING_RUNS, device), states)
            (out.sum() + last.sum()).backward()

    def gated_delta(self, inputs: DeltaInputs, runs: TokenRuns, states_N: Tensor) -> tuple[Tensor, Tensor]:
        out, last = chunk_gated_delta_rule(
            *(x.contiguous()[None] for x in inputs),
            initial_state=states_N,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=runs.on_device,
            chunk_indices=upload(_chunks(runs), states_N.device),  # fla's own upload of these waits for the card.
            chunk_size=CHUNK,
        )
        return out[0], last

    def delta_in_cache(self, inputs: DeltaInputs, runs: TokenRuns, states: Tensor, slots_N: Tensor) -> Tensor:
        way = Ops if len(inputs.v) >= LONG_RUN * len(runs) else FusedOps
        return way.delta_in_cache(self, inputs, runs, states, slots_N)


def _chunks(runs: TokenRuns) -> np.ndarray:
    """For each chunk, its run and its place in that run."""
    counts = -(-np.diff(runs.bounds) // CHUNK)
    run = np.repeat(np.arange(len(runs)), counts)
    first = np.cumsum(counts) - counts
    return np.stack([run, np.arange(len(run)) - first[run]], 1)
