"""The operators for CUDA. None of them waits for the device, so a CUDA graph can hold a whole decoding step."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.gpu.attention import Plan, SpanPlans, tree_attention
from treadle.ops.gpu.elementwise import FusedElementwise, rope_into_cache
from treadle.ops.gpu.products import product
from treadle.ops.gpu.softmax import Score, pick
from treadle.ops.layouts import Attend, AttendInCache, Decoding, LowRank, Rotation, Span, Tree
from treadle.ops.reference import Prelude, Updates


class FusedOps(FusedElementwise):
    graphs = True

    def __init__(self, *, exact: bool = False) -> None:
        """Exact operators give up cuBLAS and the splitting of contexts, whose order of summing goes by the batch."""
        self.exact = exact

    def for_sampling(self, lora: LowRank) -> LowRank:
        return _joined(lora, lora.a.dtype)

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, updates: Updates, before: Prelude = None
    ) -> Tensor:
        x = before(x) if before else x
        y = self._product(x, weight, bias)
        for rows, parts in updates:
            lora = _joined(parts, x.dtype)
            (b,), (columns,) = lora.b, lora.columns
            low = lora.scaled(self._product(x[rows], lora.a))
            if not torch.is_grad_enabled():
                part = y[rows, columns]
                part.add_(product(low, b)) if self.exact else part.addmm_(low, b.T)
            elif rows == slice(None):  # Autograd would copy all of y for an update in place.
                b = F.pad(b, (0, 0, columns.start, len(weight) - columns.stop))
                y = y + product(low, b) if self.exact else torch.addmm(y, low, b.T)
            else:
                y[rows, columns] += self._product(low, b)
        return y

    def grouped_linear(self, x: Tensor, weight_EOI: Tensor, ends_E: Tensor) -> Tensor:
        return product(x, weight_EOI, ends_E)

    def rope_into_cache(
        self, q_THK: Tensor, k_TGK: Tensor, v_TGK: Tensor, rotation: Rotation, cache_2SGK: Tensor, slots_T: Tensor
    ) -> Tensor:
        keys, values = cache_2SGK
        return rope_into_cache(q_THK, k_TGK, v_TGK, rotation, keys, values, _no_shifts(q_THK.device), slots_T)

    def tree_attention(self, tree: Tree, window: int | None, scale: float, device: torch.device) -> Attend:
        return tree_attention(tree, window, scale, device)

    def paged_attention(self, spans: Sequence[Span], window: int | None, scale: float, device: torch.device) -> Attend:
        return SpanPlans(spans, window, scale, splits=not self.exact)

    def decoding_attention(self, state: Decoding, windows: Sequence[int | None], scale: float) -> AttendInCache:
        (rows, pages), bits = state.pages.shape, state.page_tokens.bit_length() - 1
        row = torch.arange(rows, device=state.pages.device)
        tiles = torch.stack([row, state.active.long(), state.positions, row * pages], 1).int()
        page = state.pages.gather(1, (state.positions >> bits).clamp(max=pages - 1)[:, None])[:, 0]
        slots = torch.where(state.active, page * state.page_tokens + state.positions % state.page_tokens, -1)
        plan = functools.partial(
            Plan, table=state.pages, tiles=tiles, page_bits=bits, scale=scale, decodes=not self.exact
        )

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation) -> Tensor:
            cache, shifts = (state.anchor, state.anchor), state.shifts[layer]
            q = rope_into_cache(q, k, v, rotation, *cache, shifts, slots)
            return plan(shifts=shifts, window=windows[layer])(q, *cache, k.shape[1])[0]

        return attend

    def draw(self, logits_TV: Tensor, scale_T: Tensor, how_T: Tensor, randomness_T2: Tensor) -> tuple[Tensor, Tensor]:
        tokens, logprobs, *_ = pick(logits_TV, scale_T, how_T, randomness_T2)
        return tokens, logprobs

    def score(self, logits_TV: Tensor, targets_T: Tensor, scale_T: Tensor) -> tuple[Tensor, Tensor]:
        return Score.apply(logits_TV, targets_T, scale_T)

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self.exact:
            return F.linear(x, weight, bias)
        return product(x, weight) if bias is None else product(x, weight) + bias


def _joined(lora: LowRank, dtype: torch.dtype) -> LowRank:
    """The update as one part, whose B is block-diagonal. Fewer products matter more here than smaller ones."""
    if len(lora.b) == 1 and lora.a.dtype == dtype:
        return lora
    blocks, stop = [], lora.columns[0].start
    for b, columns in zip(lora.b, lora.columns, strict=True):
        blocks.append(F.pad(b, (0, 0, columns.start - stop, 0)))
        stop = columns.stop
    b = torch.block_diag(*blocks).to(dtype)
    return LowRank(lora.a.to(dtype), (b,), (slice(lora.columns[0].start, stop),), lora.scale, lora.gate)


@functools.cache
def _no_shifts(device: torch.device) -> Tensor:
    return torch.zeros(2, dtype=torch.int64, device=device)
