"""One trainable policy: an adapter, or a private copy of every weight, with its optimizer."""

from torch import Tensor

from treadle.learner.optimizer import MasterAdamW
from treadle.model.config import LoraConfig
from treadle.model.decoder import Decoder
from treadle.model.lora import Adapter
from treadle.model.weights import Substitute, checkpoint_views, clone_decoder


class Policy:
    def __init__(self, base: Decoder, lora: LoraConfig, seed: int) -> None:
        self.lora = lora
        self.adapter = Adapter.fresh(base, lora, seed) if lora.rank else None
        self.decoder = base if self.adapter else clone_decoder(base)
        self.optimizer = MasterAdamW((self.adapter or self.decoder).parameters())

    def views(self, of: Substitute = Tensor.detach) -> dict[str, Tensor]:
        """The trainable tensors, or their stand-ins, under the names that the outside world knows."""
        return self.adapter.peft_views(of) if self.adapter else checkpoint_views(self.decoder, of)
