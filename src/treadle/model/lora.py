"""LoRA adapters: fused like the projections that they update, and named as PEFT names them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from treadle.errors import TreadleError
from treadle.model.config import LoraConfig, target_of
from treadle.model.layers.experts import ExpertStack
from treadle.model.protocol import LanguageModel, Substitute
from treadle.model.weights import fill
from treadle.ops import LowRank

PEFT_PREFIX = "base_model.model."


def peft_rank(tensors: Mapping[str, Tensor], experts: int) -> int:
    for name, tensor in tensors.items():
        if name.endswith(".lora_B.weight"):
            return tensor.shape[-1] // (max(experts, 1) if target_of(name) == "experts" else 1)
    raise TreadleError("The adapter holds no LoRA weights.")


class Adapter:
    """Low-rank updates by projection name. It never touches the decoder, so any number can share one."""

    def __init__(
        self, decoder: LanguageModel, rank: int, alpha: float, adapts: Callable[[str], bool], dtype: torch.dtype
    ) -> None:
        self.rank, self.alpha = rank, alpha
        self.updates: dict[str, LowRank] = {}
        self._modules: dict[str, list[str]] = {}
        for layer in decoder.adaptable():
            if columns := {name: span for name, span in layer.columns().items() if adapts(name)}:
                # Experts' factors lie side by side, as PEFT has them: each expert has `rank` of its own.
                width = rank * (layer.experts if isinstance(layer, ExpertStack) else 1)
                a = torch.zeros(len(columns) * width, layer.weight.shape[-1], dtype=dtype, device=decoder.device)
                b = tuple(a.new_zeros(span.stop - span.start, width) for span in columns.values())
                self.updates[layer.name] = LowRank(a, b, tuple(columns.values()), alpha / rank)
                self._modules[layer.name] = list(columns)

    @classmethod
    def fresh(cls, decoder: LanguageModel, config: LoraConfig, seed: int) -> Adapter:
        """A float32 adapter that changes nothing yet, drawn from the same distribution as PEFT's."""
        modules = config.modules()
        alpha = config.alpha or config.rank
        adapter = cls(decoder, config.rank, alpha, decoder.targeted(config).__contains__, torch.float32)
        if not adapter.updates or ("experts" in modules and not decoder.arch.experts):
            raise TreadleError(f"lora.targets is {list(config.targets)}, but the model has no such layers.")
        generator = torch.Generator().manual_seed(seed)
        for update in () if decoder.device.type == "meta" else adapter.updates.values():
            bound = update.a.shape[-1] ** -0.5
            update.a.copy_(torch.empty(update.a.shape).uniform_(-bound, bound, generator=generator))
        return adapter

    @classmethod
    def from_peft(
        cls, decoder: LanguageModel, tensors: Mapping[str, Tensor], alpha: float, dtype: torch.dtype
    ) -> Adapter:
        """A copy of PEFT-named tensors."""
        rank = peft_rank(tensors, decoder.arch.experts)
        adapter = cls(decoder, rank, alpha, lambda name: f"{PEFT_PREFIX}{name}.lora_A.weight" in tensors, dtype)
        fill(adapter.peft_views(), tensors.items(), "The adapter")
        return adapter

    def for_sampling(self, decoder: LanguageModel) -> dict[str, LowRank]:
        """The updates in the form that is quickest to decode with. The adapter must never change afterwards."""
        quicker = decoder.ops.for_sampling
        return {name: u if target_of(name) == "experts" else quicker(u) for name, u in self.updates.items()}

    @torch.no_grad()
    def merge_into(self, decoder: LanguageModel) -> None:
        """Adds the updates to the weights. An adapted head stops being tied to the embedding."""
        if decoder.head.name in self.updates:
            decoder.untie_head()
        for layer in decoder.adaptable():
            self.add_to(layer.weight, layer)

    def add_to(self, weight: Tensor, layer: Any) -> None:
        if isinstance(layer, ExpertStack) and (update := self.updates.get(layer.name)):
            a, b = layer.factors(update)
            weight.baddbmm_(b, a, alpha=update.scale)
        elif update := self.updates.get(layer.name):
            for a, b, columns in zip(update.a.split(update.rank), update.b, update.columns, strict=True):
                weight[columns].addmm_(b, a, alpha=update.scale)

    def parameters(self) -> list[Tensor]:
        return [factor for update in self.updates.values() for factor in (update.a, *update.b)]

    def peft_views(self, of: Substitute = Tensor.detach) -> dict[str, Tensor]:
        views = {}
        for projection, update in self.updates.items():
            for name, a, b in zip(self._modules[projection], of(update.a).split(update.rank), update.b, strict=True):
                views[f"{PEFT_PREFIX}{name}.lora_A.weight"] = a
                views[f"{PEFT_PREFIX}{name}.lora_B.weight"] = of(b)
        return views
