"""Fast twins for the CPU. They need no compiler: each is a better arrangement of torch's own kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from treadle.ops.cpu.decode import decode_attention
from treadle.ops.cpu.elementwise import RmsNorm, Rope, SwiGlu
from treadle.ops.cpu.linear import FrozenLoraLinear, sampling_linear
from treadle.ops.cpu.tree import TreeAttention, plan_blocks
from treadle.ops.head import frozen_head_logprobs
from treadle.ops.layouts import Attend, Span, Tree
from treadle.ops.reference import Ops, Updates


class CpuOps(Ops):
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None, updates: Updates = ()) -> Tensor:
        if not torch.is_grad_enabled():
            return sampling_linear(x, weight, bias, updates)
        if len(updates) == 1 and updates[0][0] == slice(None) and not weight.requires_grad:
            lora = updates[0][1]
            factors = (factor.to(x.dtype) for factor in (lora.a, *lora.b))
            return FrozenLoraLinear.apply(x, weight, bias, lora, *factors)
        return super().linear(x, weight, bias, updates)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if x.requires_grad and x.dtype == torch.float32:
            return RmsNorm.apply(x, weight, eps)
        return super().rms_norm(x, weight, eps)

    def rope(self, x_THK: Tensor, cos_T1K: Tensor, sin_T1K: Tensor) -> Tensor:
        return Rope.apply(x_THK, cos_T1K, sin_T1K) if x_THK.requires_grad else super().rope(x_THK, cos_T1K, sin_T1K)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return SwiGlu.apply(gate_up) if gate_up.requires_grad else super().swiglu(gate_up)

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
