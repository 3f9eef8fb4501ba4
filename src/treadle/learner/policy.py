"""One trainable policy: an adapter, or a private copy of every weight, with its optimizer."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from treadle.learner.loss_scale import LossScale
from treadle.learner.optimizer import MasterAdamW
from treadle.model.adapter_shape import layer_of
from treadle.model.config import LoraConfig
from treadle.model.files.policy_files import MANIFEST, WEIGHTS, read_manifest
from treadle.model.files.stored_tensors import StoredTensors
from treadle.model.lora import Adapter, with_targets_of
from treadle.model.peft_files import read_peft
from treadle.model.protocol import LanguageModel, Substitute
from treadle.types import Weights

VALUE_HEAD = "value_head.weight"


class Policy:
    """The weights that train, with their optimizer, any value head and any loss scale."""

    def __init__(
        self,
        base: LanguageModel,
        lora: LoraConfig,
        seed: int,
        value_head: bool,
        model: str,
        clone: Callable[[LanguageModel], LanguageModel] = lambda base: base.clone(),
        optimizer: Callable[[list[Tensor]], MasterAdamW] = MasterAdamW,
    ) -> None:
        self.lora = lora
        self.adapter: Adapter | None = None
        if lora.init:
            start = read_start(Path(lora.init).expanduser(), model)
            if "targets" not in lora.model_fields_set:
                self.lora = with_targets_of(map(layer_of, start.tensors), lora)
            self.adapter = Adapter.continuing(base, self.lora, start)
        elif lora.rank:
            self.adapter = Adapter.fresh(base, lora, seed)
        self.decoder = base if self.adapter else clone(base)
        # A linear read-out of the last hidden state. Its last entry is the bias.
        self.value_head = torch.zeros(base.arch.width + 1, device=base.device) if value_head else None
        extra = [] if self.value_head is None else [self.value_head]
        trained = self.adapter.parameters() if self.adapter else self.decoder.trainable().values()
        self.optimizer = optimizer([*trained, *extra])
        self.loss_scale = LossScale() if base.dtype == torch.float16 else None

    def views(self, of: Substitute = Tensor.detach) -> dict[str, Tensor]:
        """The policy's tensors, or their stand-ins, under the names that the outside world knows."""
        return self.adapter.peft_views(of) if self.adapter else self.decoder.checkpoint_views(of)

    def all_views(self, of: Substitute) -> dict[str, Tensor]:
        """`views` with the value head, which is saved but never published."""
        return self.views(of) | ({} if self.value_head is None else {VALUE_HEAD: of(self.value_head)})


def read_start(folder: Path, model: str) -> Weights:
    """The weights of `lora.init`: a checkpoint, or a PEFT adapter for `model`."""
    return read_weights(folder, 0) if (folder / MANIFEST).is_file() else read_peft(folder, base=model)


def read_weights(folder: Path, version: int) -> Weights:
    """A saved policy as a sampler takes it."""
    lora, *_ = read_manifest(folder)
    alpha = (lora.alpha or lora.rank) if lora.rank else None
    stored = StoredTensors(folder, WEIGHTS, without=[VALUE_HEAD])
    return Weights(tensors=dict(stored) if lora.rank else stored, version=version, lora_alpha=alpha)
