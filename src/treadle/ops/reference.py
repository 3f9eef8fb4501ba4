"""Each operator in its plain form: short, obviously right, and the twin that fast paths are tested against."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from treadle.ops.layouts import Attend, LowRank, Span, Tree

Updates = Sequence[tuple[slice, LowRank]]
"""The LoRA update of each run of a batch's tokens that has one."""

Prelude = Callable[[Tensor], Tensor] | None
"""A cheap function to apply to the input first. A fast twin may compute it again rather than keep its result."""

HEAD_TILE_LOGITS = {"cpu": 2**23, "cuda": 2**28}


class Ops:
    def prepare(self, constants: Iterable[Tensor]) -> None:
        """Announces weight matrices that will never change, which a fast twin may keep in another form."""

    def for_sampling(self, lora: LowRank) -> LowRank:
        """The same update, in the form that is quickest to decode with. It must never change afterwards."""
        return lora

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, updates: Updates, before: Prelude = None
    ) -> Tensor:
        x = before(x) if before else x
        y = F.linear(x, weight, bias)
        for rows, lora in updates:
            low = F.linear(x[rows], lora.a.to(x.dtype)) * lora.scale
            for part, b, columns in zip(low.split(lora.rank, -1), lora.b, lora.columns, strict=True):
                y[rows, columns] += F.linear(part, b.to(x.dtype))
        return y

    def grouped_linear(self, x: Tensor, weight_EOI: Tensor, ends_E: Tensor) -> Tensor:
        """Rows sorted by expert, each run times its expert's matrix. `ends` says where each run stops."""
        return torch.cat([F.linear(*pair) for pair in zip(x.split(group_sizes(ends_E)), weight_EOI, strict=True)])

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight

    def rope(self, x_THK: Tensor, cos_T1K: Tensor, sin_T1K: Tensor) -> Tensor:
        """Rotates pairs that lie half a head apart. The first half of `sin` is already negated."""
        return torch.addcmul(x_THK * cos_T1K, x_THK.roll(x_THK.shape[-1] // 2, -1), sin_T1K)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up

    def tree_attention(self, tree: Tree, window: int | None, scale: float, device: torch.device) -> Attend:
        """Attention among the tokens of a packed prefix tree, for training."""
        everything = slice(0, len(tree.ends))
        mask = torch.from_numpy(tree.visible(everything, everything, window)).to(device)
        return lambda q_THK, k_TGK, v_TGK: _masked_attention(q_THK, k_TGK, v_TGK, mask, scale)

    def paged_attention(self, spans: Sequence[Span], window: int | None, scale: float, device: torch.device) -> Attend:
        """Attention of new tokens over the cache, which already holds their own keys and values."""
        plans = []
        for span in spans:
            slots = span.slots_in(window)
            age = np.arange(len(slots) - span.length, len(slots))[:, None] - np.arange(len(slots))
            mask = (age >= 0) & (age < (window or len(slots)))
            rows = slice(span.start, span.start + span.length)
            plans.append((rows, torch.from_numpy(slots).to(device), torch.from_numpy(mask).to(device)))

        def attend(q_THK: Tensor, k_SGK: Tensor, v_SGK: Tensor) -> Tensor:
            return torch.cat(
                [_masked_attention(q_THK[rows], k_SGK[slots], v_SGK[slots], mask, scale) for rows, slots, mask in plans]
            )

        return attend

    def head_logprobs(
        self, logits_of: Callable[[Tensor], Tensor], vocab: int, hidden_TD: Tensor, targets_T: Tensor, scale_T: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each target's log-prob and each position's entropy. Logits exist for one tile at a time, in both passes."""

        def tile(hidden: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
            logprobs = (logits_of(hidden).float() * scale[:, None]).log_softmax(-1)
            return logprobs.gather(-1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)

        rows = max(64, HEAD_TILE_LOGITS[hidden_TD.device.type] // vocab)
        tiles = zip(hidden_TD.split(rows), targets_T.split(rows), scale_T.split(rows), strict=True)
        logprobs, entropy = zip(*(checkpoint(tile, *inputs, use_reentrant=False) for inputs in tiles), strict=True)
        return torch.cat(logprobs), torch.cat(entropy)

    def frozen_head_logprobs(
        self, weight_VD: Tensor, hidden_TD: Tensor, targets_T: Tensor, scale_T: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The same for a head that needs no gradient of its own."""
        return self.head_logprobs(lambda x: F.linear(x, weight_VD), len(weight_VD), hidden_TD, targets_T, scale_T)


def group_sizes(ends: Tensor) -> list[int]:
    return np.diff(ends.tolist(), prepend=0).tolist()


def _masked_attention(q_THK: Tensor, k_SGK: Tensor, v_SGK: Tensor, mask_TS: Tensor, scale: float) -> Tensor:
    q, k, v = (x.transpose(0, 1)[None] for x in (q_THK, k_SGK, v_SGK))
    return F.scaled_dot_product_attention(q, k, v, mask_TS, scale=scale, enable_gqa=True)[0].transpose(0, 1)
