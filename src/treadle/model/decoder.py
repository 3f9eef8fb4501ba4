"""The decoder. All that varies between calls, adapters, attention and routes included, arrives in the batch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from treadle.model.config import LoraConfig, target_of
from treadle.model.families.architecture import Architecture
from treadle.model.layers.experts import ExpertStack
from treadle.model.layers.layer import Layer, scaled
from treadle.model.layers.parts import Adapters, Batch, KvState, Norm, Projection, Weighted
from treadle.model.layers.routes import Router, routes_in_tree
from treadle.model.protocol import Computed, Substitute, TreeBatch, TreeOutput
from treadle.ops import LowRank, Ops, Rotation, choose_ops
from treadle.runtime.device import make_current, upload


class Decoder(nn.Module):
    """A `LanguageModel` of one of the families in `treadle.model.families.table`."""

    paged = shares_prefixes = True
    frequencies: Tensor

    def __init__(self, arch: Architecture, ops: Ops, dtype: torch.dtype) -> None:
        """The weights are frozen, and have no memory until `materialize`."""
        super().__init__()
        self.arch, self.ops, self.device, self.dtype = arch, ops, torch.device("meta"), dtype
        with torch.device("meta"):
            self.embedding = nn.Parameter(torch.empty(arch.embedding_rows, arch.width))
            self.layers = nn.ModuleList(Layer(arch, ops, index) for index in range(arch.layers))
            self.norm = Norm(ops, arch.family.weights.final_norm, arch.width, arch.norm_eps)
            self.head = Projection(ops, arch.width, {arch.family.weights.head: arch.embedding_rows})
        self.requires_grad_(False).to(dtype)
        if arch.tied:
            self.head.weight = self.embedding

    def materialize(self, device: torch.device) -> Self:
        """Gives the weights memory, unset, for a loader to fill."""
        self.to_empty(device=device)
        if self.arch.tied:
            self.head.weight = self.embedding
        self.device, self.frequencies = device, torch.tensor(self.arch.rope_frequencies, device=device)
        return self

    def forward(self, batch: Batch, *, recompute: bool = False) -> Tensor:
        """Every token's last hidden state. With `recompute`, only each layer's input is kept for the backward pass."""
        x_TD = scaled(F.embedding(batch.tokens, self.embedding), self.arch.embedding_scale)
        angles = batch.positions[:, None, None] * self.frequencies
        cos, sin = (scaled(wave, self.arch.rope_scale).to(self.dtype) for wave in self.ops.waves(angles))
        rotation = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        for layer in self.layers:
            inputs = x_TD, rotation, batch
            x_TD = checkpoint(layer, *inputs, use_reentrant=False) if recompute else layer(*inputs)
        return self.norm(x_TD)

    def trainable(self) -> dict[str, nn.Parameter]:
        return dict(self.named_parameters())

    @property
    def states(self) -> list[KvState]:
        """What each layer keeps of earlier tokens."""
        return [layer.mixer.state for layer in self.modules() if isinstance(layer, Layer)]

    def run_tree(self, batch: TreeBatch) -> TreeOutput:
        arch, ops, device, tree = self.arch, self.ops, self.device, batch.tree
        plans = {window: ops.tree_attention(tree, window, arch.attention_scale, device) for window in {*arch.windows}}
        kept: list[tuple[Tensor, Tensor]] | None = [] if batch.is_stem else None

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation) -> Tensor:
            q, k = ops.rope(q, *rotation), ops.rope(k, *rotation)
            if kept is not None:
                v = v.contiguous()  # As a view, it would keep the whole fused projection alive.
                kept.append((k, v))
            if batch.held:
                k = torch.cat([*(each.keys[layer] for each in batch.held), k])
                v = torch.cat([*(each.values[layer] for each in batch.held), v])
            return plans[arch.windows[layer]](q, k, v)

        router = Router(arch, device, routes_in_tree(tree, batch.rows, batch.paths) if arch.experts else None)
        tokens = Batch(
            tokens=upload(batch.tokens, device),
            positions=upload(tree.positions[tree.held :], device),
            attend=attend,
            route=router,
            adapters=[(slice(None), batch.updates)] if batch.updates else (),
        )
        states = self(tokens, recompute=batch.recompute)
        computed = Computed([k for k, _ in kept or ()], [v for _, v in kept or ()], states)
        kept = None  # A recomputed layer adds nothing, and the graph must not hold its own outputs.
        return TreeOutput(computed, batch.paths, router.counts() if arch.expert_layers else None)

    def checkpoint_views(self, of: Substitute = Tensor.detach) -> dict[str, Tensor]:
        views = {f"{self.arch.family.weights.embedding}.weight": of(self.embedding)}
        for module in self.modules():
            if isinstance(module, Norm):
                views[f"{module.name}.weight"] = of(module.weight)
            elif isinstance(module, ExpertStack):
                views |= module.checkpoint_views(of(module.weight))
            elif isinstance(module, Projection) and module.weight is not self.embedding:
                for kind, parameter in module.named_parameters():
                    fused = of(parameter)
                    views |= {f"{name}.{kind}": fused[columns] for name, columns in module.columns().items()}
        return views

    def adaptable(self) -> list[Weighted]:
        return [layer for layer in self.modules() if isinstance(layer, Weighted)]

    def targeted(self, config: LoraConfig) -> set[str]:
        return {name for layer in self.adaptable() for name in layer.columns() if target_of(name) in config.modules()}

    def untie_head(self) -> None:
        self.head.weight = nn.Parameter(self.head.weight.clone(), requires_grad=False)

    def prepare(self) -> None:
        for layer in self.adaptable():
            layer.freeze()

    def clone(self, dtype: torch.dtype | None = None) -> Self:
        ops = self.ops
        if dtype and type(ops) is not Ops:
            make_current(self.device)
            ops = choose_ops(self.device, dtype, self.arch.sizes, exact=ops.exact)
        twin = type(self)(self.arch, ops, dtype or self.dtype).materialize(self.device)
        twin.load_state_dict(self.state_dict())
        return twin

    def logits(self, hidden_TD: Tensor, adapters: Adapters = ()) -> Tensor:
        """Logits before `arch.logit_scale`, which callers fold into their temperature."""
        return self.head(hidden_TD, adapters)[:, : self.arch.vocab]

    def logprobs(
        self, hidden_TD: Tensor, targets_T: Tensor, temperature_T: Tensor, adapter: Mapping[str, LowRank] | None
    ) -> tuple[Tensor, Tensor]:
        inputs = hidden_TD, targets_T, self.arch.logit_scale / temperature_T
        adapters = [(slice(None), adapter)] if adapter and self.head.name in adapter else []
        frozen = None if adapters or self.head.weight.requires_grad else self.head.weight[: self.arch.vocab]
        return self.ops.head_logprobs(lambda hidden: self.head(hidden, adapters), self.arch.vocab, *inputs, frozen)
