"""LoRA adapters: fused like the projections that they update, and named as PEFT names them."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from treadle.errors import TreadleError
from treadle.model.config import LoraConfig
from treadle.model.decoder import Decoder, Projection
from treadle.model.weights import Substitute, fill
from treadle.ops import LowRank

PEFT_PREFIX = "base_model.model."


class Adapter:
    """Low-rank updates by projection name. It never touches the decoder, so any number can share one."""

    def __init__(
        self, decoder: Decoder, rank: int, alpha: float, adapts: Callable[[str], bool], dtype: torch.dtype
    ) -> None:
        self.rank, self.alpha = rank, alpha
        self.updates: dict[str, LowRank] = {}
        self._modules: dict[str, list[str]] = {}
        for projection in decoder.modules():
            if not isinstance(projection, Projection):
                continue
            columns = {name: span for name, span in projection.columns().items() if adapts(name)}
            if columns:
                a = projection.weight.new_zeros(len(columns) * rank, projection.weight.shape[1], dtype=dtype)
                b = tuple(a.new_zeros(span.stop - span.start, rank) for span in columns.values())
                self.updates[projection.name] = LowRank(a, b, tuple(columns.values()), alpha / rank)
                self._modules[projection.name] = list(columns)

    @classmethod
    def fresh(cls, decoder: Decoder, config: LoraConfig, seed: int) -> Adapter:
        """A float32 adapter that changes nothing yet, drawn from the same distribution as PEFT's."""
        modules = config.modules()
        alpha = config.alpha or config.rank
        adapter = cls(decoder, config.rank, alpha, lambda name: name.rpartition(".")[2] in modules, torch.float32)
        generator = torch.Generator().manual_seed(seed)
        for update in adapter.updates.values():
            bound = update.a.shape[-1] ** -0.5
            update.a.copy_(torch.empty(update.a.shape).uniform_(-bound, bound, generator=generator))
        return adapter

    @classmethod
    def from_peft(cls, decoder: Decoder, tensors: Mapping[str, Tensor], alpha: float, dtype: torch.dtype) -> Adapter:
        """A copy of PEFT-named tensors."""
        ranks = [tensor.shape[-1] for name, tensor in tensors.items() if name.endswith(".lora_B.weight")]
        if not ranks:
            raise TreadleError("The adapter holds no LoRA weights.")
        adapter = cls(decoder, ranks[0], alpha, lambda name: f"{PEFT_PREFIX}{name}.lora_A.weight" in tensors, dtype)
        fill(adapter.peft_views(), tensors.items(), "The adapter")
        return adapter

    def parameters(self) -> list[Tensor]:
        return [factor for update in self.updates.values() for factor in (update.a, *update.b)]

    def peft_views(self, of: Substitute = Tensor.detach) -> dict[str, Tensor]:
        views = {}
        for projection, update in self.updates.items():
            for name, a, b in zip(self._modules[projection], of(update.a).split(self.rank), update.b, strict=True):
                views[f"{PEFT_PREFIX}{name}.lora_A.weight"] = a
                views[f"{PEFT_PREFIX}{name}.lora_B.weight"] = of(b)
        return views
