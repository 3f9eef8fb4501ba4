"""The gated delta rule in chunks on tensor cores, by the kernels of `fla-core`."""

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor

from treadle.ops.gpu.fused import FusedOps
from treadle.ops.layouts import DeltaInputs, TokenRuns
from treadle.ops.reference import Ops
from treadle.runtime.cards import Card

LONG_RUN = 64
"""A step that samples takes the chunked kernels only if its runs are this long on average."""


class FlaOps(FusedOps):
    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self.name = "fla"

    def gated_delta(self, inputs: DeltaInputs, runs: TokenRuns, states_N: Tensor) -> tuple[Tensor, Tensor]:
        out, last = chunk_gated_delta_rule(
            *(x.contiguous()[None] for x in inputs),
            initial_state=states_N,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=runs.on_device,
            cu_seqlens_cpu=torch.from_numpy(runs.bounds),
        )
        return out[0], last

    def delta_in_cache(self, inputs: DeltaInputs, runs: TokenRuns, states: Tensor, slots_N: Tensor) -> Tensor:
        way = Ops if len(inputs.v) >= LONG_RUN * len(runs) else FusedOps
        return way.delta_in_cache(self, inputs, runs, states, slots_N)
