"""A mixture-of-experts block. Tokens are sorted by expert, so that each layer makes two grouped products."""

import torch
from torch import Tensor, nn

from treadle.model.families.architecture import Architecture
from treadle.model.layers.parts import Adapters, Batch, Norm, Projection, Weighted
from treadle.ops import LowRank, Ops


class ExpertStack(Weighted):
    """One linear layer of every expert: [experts, outputs, inputs]. `name` is PEFT's, and `parts` the checkpoint's."""

    def __init__(self, ops: Ops, name: str, parts: list[str], experts: int, outputs: int, inputs: int) -> None:
        super().__init__()
        self.ops, self.name, self._parts = ops, name, parts
        self.weight = nn.Parameter(torch.empty(experts, outputs, inputs))

    def columns(self) -> dict[str, slice]:
        return {self.name: slice(0, self.weight.shape[1])}

    def checkpoint_views(self, stack: Tensor) -> dict[str, Tensor]:
        if "{}" not in self._parts[0]:
            return {f"{self._parts[0]}.weight": stack}
        return {
            f"{name.format(expert)}.weight": part
            for expert, matrix in enumerate(stack)
            for name, part in zip(self._parts, matrix.chunk(len(self._parts)), strict=True)
        }

    def factors(self, lora: LowRank) -> tuple[Tensor, Tensor]:
        """An update's A as [experts, rank, inputs], and its B as [experts, outputs, rank]."""
        experts = len(self.weight)
        return lora.a.unflatten(0, (experts, -1)), lora.b[0].unflatten(1, (-1, experts)).permute(2, 0, 1)

    def forward(self, x: Tensor, ends_E: Tensor, tokens: Tensor, adapters: Adapters) -> Tensor:
        """`tokens` says which of the batch's tokens each row of `x` belongs to."""
        y = self.ops.grouped_linear(x, self.matrix, ends_E)
        for rows, adapter in adapters:
            if lora := adapter.get(self.name):
                a, b = (self.ops.matrix(factor.to(x.dtype).contiguous()) for factor in self.factors(lora))
                low = lora.scaled(self.ops.grouped_linear(x, a, ends_E), tokens)
                if rows != slice(None):
                    low = low * ((tokens >= rows.start) & (tokens < rows.stop))[:, None]
                y = y + self.ops.grouped_linear(low, b, ends_E)
        return y


class Experts(nn.Module):
    def __init__(self, arch: Architecture, ops: Ops, layer: int) -> None:
        super().__init__()
        self.arch, self.ops, self.layer = arch, ops, layer
        names, layers = arch.family.weights.experts, arch.family.weights.layers
        assert names is not None
        block, peft = (f"{layers}.{layer}.{name}" for name in (names.block, f"{names.peft_block}.experts"))
        gate_up, down = ([f"{block}.{part}" for part in parts] for parts in (names.gate_up, names.down))
        self.router = Projection(ops, arch.width, {f"{block}.{names.router}": arch.experts})
        # PEFT wraps the experts once for each of their two weights, and the first ends up inside.
        self.gate_up = ExpertStack(ops, f"{peft}.base_layer", gate_up, arch.experts, 2 * arch.expert_width, arch.width)
        self.down = ExpertStack(ops, peft, down, arch.experts, arch.width, arch.expert_width)

    def forward(self, x_TD: Tensor, norm: Norm, batch: Batch) -> Tensor:
        arch, x_TD = self.arch, norm(x_TD)
        logits = self.router(x_TD, batch.adapters).float()
        chosen_TK = batch.route(self.layer, logits.topk(arch.top_k).indices)
        # Only the choice is replayed. The gates come from the live logits, so the router gets its gradient.
        gates = (
            logits.gather(-1, chosen_TK).softmax(-1)
            if arch.normalise_gates
            else logits.softmax(-1).gather(-1, chosen_TK)
        )

        experts, order = chosen_TK.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(arch.experts, device=x_TD.device), right=True, out_int32=True)
        groups = ends, order // arch.top_k, batch.adapters
        hidden = self.ops.swiglu(self.gate_up(x_TD.index_select(0, groups[1]), *groups))
        # Gated here, where rows are narrow: the product that follows is linear.
        outputs = self.down(hidden * gates.flatten()[order, None].to(hidden.dtype), *groups)
        return self.ops.sum_experts(outputs.index_select(0, order.argsort()).unflatten(0, chosen_TK.shape))
