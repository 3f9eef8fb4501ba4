"""One layer of the decoder, put together as its `LayerSpec` says. A new kind of block is a class and an entry here."""

from torch import Tensor, nn

from treadle.model.families.architecture import Architecture
from treadle.model.layers.attention import Attention
from treadle.model.layers.experts import Experts
from treadle.model.layers.mlp import Mlp
from treadle.model.layers.parts import Batch, Norm
from treadle.ops import Ops, Rotation

MIXERS = {"attention": Attention}
"""Each declares, as its `state`, what it keeps of earlier tokens."""
FEED_FORWARDS = {"mlp": Mlp, "experts": Experts}


class Layer(nn.Module):
    def __init__(self, arch: Architecture, ops: Ops, index: int) -> None:
        super().__init__()
        spec, names = arch.specs[index], arch.family.weights
        self.residual_scale = arch.residual_scale
        self.mixer_norm = Norm(ops, f"{names.layers}.{index}.{names.attention_norm}", arch.width, arch.norm_eps)
        self.mixer = MIXERS[spec.mixer](arch, ops, index)
        self.mlp_norm = Norm(ops, f"{names.layers}.{index}.{names.mlp_norm}", arch.width, arch.norm_eps)
        self.mlp = FEED_FORWARDS[spec.feed_forward](arch, ops, index)

    def forward(self, x_TD: Tensor, rotation: Rotation, batch: Batch) -> Tensor:
        x_TD = x_TD + scaled(self.mixer(x_TD, self.mixer_norm, rotation, batch), self.residual_scale)
        return x_TD + scaled(self.mlp(x_TD, self.mlp_norm, batch), self.residual_scale)


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale
