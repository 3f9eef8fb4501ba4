"""Attention with grouped heads and RoPE. Which tokens see each other is up to the batch."""

from torch import Tensor, nn

from treadle.model.families.architecture import Architecture
from treadle.model.layers.parts import Batch, KvState, Norm, Projection
from treadle.ops import Ops, Rotation


class Attention(nn.Module):
    def __init__(self, arch: Architecture, ops: Ops, layer: int) -> None:
        super().__init__()
        self.arch, self.ops, self.layer = arch, ops, layer
        self.state = KvState(arch.kv_heads, arch.head_width)
        name = f"{arch.family.weights.layers}.{layer}.{arch.family.weights.attention}"
        q_width, kv_width = arch.heads * arch.head_width, arch.kv_heads * arch.head_width
        parts = {f"{name}.q_proj": q_width, f"{name}.k_proj": kv_width, f"{name}.v_proj": kv_width}
        self.qkv = Projection(ops, arch.width, parts, arch.qkv_bias)
        self.out = Projection(ops, q_width, {f"{name}.o_proj": arch.width}, arch.out_bias)
        if kind := arch.family.qk_norm:
            self.q_norm = Norm(ops, f"{name}.q_norm", arch.head_width if kind == "head" else q_width, arch.norm_eps)
            self.k_norm = Norm(ops, f"{name}.k_norm", arch.head_width if kind == "head" else kv_width, arch.norm_eps)

    def forward(self, x_TD: Tensor, norm: Norm, rotation: Rotation, batch: Batch) -> Tensor:
        arch = self.arch
        qkv = self.qkv(x_TD, batch.adapters, norm).view(len(x_TD), -1, arch.head_width)
        q, k, v = qkv.split([arch.heads, arch.kv_heads, arch.kv_heads], 1)
        if arch.family.qk_norm == "head":
            q, k = self.q_norm(q), self.k_norm(k)
        elif arch.family.qk_norm == "all":
            q, k = self.q_norm(q.flatten(1)).view_as(q), self.k_norm(k.flatten(1)).view_as(k)
        if arch.qkv_limit is not None:
            q, k, v = (x.clamp(-arch.qkv_limit, arch.qkv_limit) for x in (q, k, v))
        attended = batch.attend(self.layer, q, k, v, rotation)
        return self.out(attended.flatten(1), batch.adapters)
