"""Fast twins for the CPU. They need no compiler: each is a better arrangement of torch's own kernels."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from treadle.ops.cpu.allocator import keep_freed_memory
from treadle.ops.cpu.decode import decode_attention
from treadle.ops.cpu.elementwise import RmsNorm, Rope, SwiGlu, inverse_rms, swiglu
from treadle.ops.cpu.linear import FrozenLayer, FrozenLoraLinear, add_low_rank, product
from treadle.ops.cpu.packed import PackedWeights
from treadle.ops.cpu.tree import TreeAttention, plan_blocks
from treadle.ops.head import frozen_head_logprobs
from treadle.ops.layouts import Attend, Span, Tree
from treadle.ops.reference import Ops, Prelude, Updates


class CpuOps(Ops):
    def __init__(self) -> None:
        keep_freed_memory()
        self._packed = PackedWeights()

    def prepare(self, constants: Iterable[Tensor]) -> None:
        self._packed.add(constants)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, updates: Updates, before: Prelude = None) -> Tensor:
        inputs = before(x) if before else x
        if not torch.is_grad_enabled():
            y = product(inputs, weight, bias, self._packed)
            for rows, lora in updates:
                add_low_rank(y[rows], inputs[rows], lora)
            return y
        if len(updates) == 1 and updates[0][0] == slice(None) and not weight.requires_grad:
            lora = updates[0][1]
            layer = FrozenLayer(weight, bias, self._packed, lora, before)
            return FrozenLoraLinear.apply(layer, inputs, x.detach(), *(f.to(x.dtype) for f in (lora.a, *lora.b)))
        return super().linear(inputs, weight, bias, updates)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if x.dtype != torch.float32:
            return super().rms_norm(x, weight, eps)
        return RmsNorm.apply(x, weight, eps) if torch.is_grad_enabled() else (x * inverse_rms(x, eps)).mul_(weight)

    def rope(self, x_THK: Tensor, cos_T1K: Tensor, sin_T1K: Tensor) -> Tensor:
        return Rope.apply(x_THK, cos_T1K, sin_T1K) if x_THK.requires_grad else super().rope(x_THK, cos_T1K, sin_T1K)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return SwiGlu.apply(gate_up) if gate_up.requires_grad else swiglu(gate_up)

    def tree_attention(self, tree: Tree, window: int | None, scale: float, device: torch.device) -> Attend:
        blocks = plan_blocks(tree, window)

        def attend(q_THK: Tensor, k_TGK: Tensor, v_TGK: Tensor) -> Tensor:
            # As a view, the values would keep the whole fused projection alive until the backward pass.
            q, k, v = (x.float().contiguous() for x in (q_THK, k_TGK, v_TGK))
            return TreeAttention.apply(q, k, v, blocks, scale).to(q_THK.dtype)

        return attend

    def paged_attention(self, spans: Sequence[Span], window: int | None, scale: float, device: torch.device) -> Attend:
        decoding = [span for span in spans if span.length == 1]
        filling = [span for span in spans if span.length > 1]
        plain = super().paged_attention
        if not decoding:
            return plain(spans, window, scale, device)
        decode = decode_attention(decoding, window, scale)
        if not filling:
            return decode
        fill = plain(filling, window, scale, device)
        rows = [row for span in decoding + filling for row in range(span.start, span.start + span.length)]
        single, order = torch.tensor(rows[: len(decoding)]), torch.tensor(rows).argsort()
        return lambda q, k, v: torch.cat([decode(q[single], k, v), fill(q, k, v)])[order]

    def frozen_head_logprobs(
        self, weight_VD: Tensor, hidden_TD: Tensor, targets_T: Tensor, scale_T: Tensor
    ) -> tuple[Tensor, Tensor]:
        return frozen_head_logprobs(weight_VD, hidden_TD, targets_T, scale_T)
