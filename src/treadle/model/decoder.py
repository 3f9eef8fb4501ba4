"""The decoder. All that varies between calls, adapters, attention and routes included, arrives in the batch."""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from treadle.model.families.architecture import Architecture
from treadle.model.layers.experts import Experts, ExpertStack
from treadle.model.layers.parts import Adapters, Batch, Norm, Projection
from treadle.ops import LowRank, Ops, Rotation


class Attention(nn.Module):
    def __init__(self, arch: Architecture, ops: Ops, name: str, layer: int) -> None:
        super().__init__()
        self.arch, self.ops, self.layer = arch, ops, layer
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


class Mlp(nn.Module):
    def __init__(self, arch: Architecture, ops: Ops, name: str) -> None:
        super().__init__()
        self.ops = ops
        parts = {f"{name}.gate_proj": arch.mlp_width, f"{name}.up_proj": arch.mlp_width}
        self.gate_up = Projection(ops, arch.width, parts, arch.mlp_bias)
        self.down = Projection(ops, arch.mlp_width, {f"{name}.down_proj": arch.width}, arch.mlp_bias)

    def forward(self, x_TD: Tensor, norm: Norm, batch: Batch) -> Tensor:
        return self.down(self.gate_up(x_TD, batch.adapters, norm), batch.adapters, self.ops.swiglu)


class Layer(nn.Module):
    def __init__(self, arch: Architecture, ops: Ops, index: int) -> None:
        super().__init__()
        name = f"model.layers.{index}"
        self.residual_scale = arch.residual_scale
        self.attention_norm = Norm(ops, f"{name}.input_layernorm", arch.width, arch.norm_eps)
        self.attention = Attention(arch, ops, f"{name}.self_attn", index)
        self.mlp_norm = Norm(ops, f"{name}.post_attention_layernorm", arch.width, arch.norm_eps)
        self.mlp = Experts(arch, ops, index) if index in arch.expert_layers else Mlp(arch, ops, f"{name}.mlp")

    def forward(self, x_TD: Tensor, rotation: Rotation, batch: Batch) -> Tensor:
        x_TD = x_TD + _scaled(self.attention(x_TD, self.attention_norm, rotation, batch), self.residual_scale)
        return x_TD + _scaled(self.mlp(x_TD, self.mlp_norm, batch), self.residual_scale)


def _scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


class Decoder(nn.Module):
    frequencies: Tensor

    def __init__(self, arch: Architecture, ops: Ops, dtype: torch.dtype) -> None:
        """The weights are frozen, and have no memory until `materialize`."""
        super().__init__()
        self.arch, self.ops, self.device, self.dtype = arch, ops, torch.device("meta"), dtype
        with torch.device("meta"):
            self.embedding = nn.Parameter(torch.empty(arch.embedding_rows, arch.width))
            self.layers = nn.ModuleList(Layer(arch, ops, index) for index in range(arch.layers))
            self.norm = Norm(ops, "model.norm", arch.width, arch.norm_eps)
            self.head = Projection(ops, arch.width, {"lm_head": arch.embedding_rows})
        self.requires_grad_(False).to(dtype)
        if arch.tied:
            self.head.weight = self.embedding

    def materialize(self, device: torch.device) -> Decoder:
        """Gives the weights memory, unset, for a loader to fill."""
        self.to_empty(device=device)
        if self.arch.tied:
            self.head.weight = self.embedding
        self.device, self.frequencies = device, torch.tensor(self.arch.rope_frequencies, device=device)
        return self

    def forward(self, batch: Batch, *, recompute: bool = False) -> Tensor:
        """Every token's last hidden state. With `recompute`, only each layer's input is kept for the backward pass."""
        x_TD = _scaled(F.embedding(batch.tokens, self.embedding), self.arch.embedding_scale)
        angles = batch.positions[:, None, None] * self.frequencies
        cos, sin = (_scaled(wave, self.arch.rope_scale).to(self.dtype) for wave in self.ops.waves(angles))
        rotation = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        for layer in self.layers:
            inputs = x_TD, rotation, batch
            x_TD = checkpoint(layer, *inputs, use_reentrant=False) if recompute else layer(*inputs)
        return self.norm(x_TD)

    def trainable(self) -> dict[str, nn.Parameter]:
        return dict(self.named_parameters())

    def prepare(self) -> None:
        """Promises that the frozen weights will not change, so that the operators may keep them in a quicker form."""
        layers = (module for module in self.modules() if isinstance(module, Projection | ExpertStack))
        self.ops.prepare([layer.weight for layer in layers if not layer.weight.requires_grad])

    def logits(self, hidden_TD: Tensor, adapters: Adapters = ()) -> Tensor:
        """Logits before `arch.logit_scale`, which callers fold into their temperature."""
        return self.head(hidden_TD, adapters)[:, : self.arch.vocab]

    def logprobs(
        self, hidden_TD: Tensor, targets_T: Tensor, temperature_T: Tensor, adapter: Mapping[str, LowRank] | None
    ) -> tuple[Tensor, Tensor]:
        """Each target's log-prob and each position's entropy, without ever holding tokens x vocabulary."""
        inputs = hidden_TD, targets_T, self.arch.logit_scale / temperature_T
        adapters = [(slice(None), adapter)] if adapter and self.head.name in adapter else []
        frozen = None if adapters or self.head.weight.requires_grad else self.head.weight[: self.arch.vocab]
        return self.ops.head_logprobs(lambda hidden: self.head(hidden, adapters), self.arch.vocab, *inputs, frozen)
