"""The dense feed-forward block."""

from torch import Tensor, nn

from treadle.model.families.architecture import Architecture
from treadle.model.layers.parts import Batch, Norm, Projection
from treadle.ops import Ops


class Mlp(nn.Module):
    def __init__(self, arch: Architecture, ops: Ops, layer: int) -> None:
        super().__init__()
        self.ops, name = ops, f"{arch.family.weights.layers}.{layer}.{arch.family.weights.mlp}"
        parts = {f"{name}.gate_proj": arch.mlp_width, f"{name}.up_proj": arch.mlp_width}
        self.gate_up = Projection(ops, arch.width, parts, arch.mlp_bias)
        self.down = Projection(ops, arch.mlp_width, {f"{name}.down_proj": arch.width}, arch.mlp_bias)

    def forward(self, x_TD: Tensor, norm: Norm, batch: Batch) -> Tensor:
        return self.down(self.gate_up(x_TD, batch.adapters, norm), batch.adapters, self.ops.swiglu)
