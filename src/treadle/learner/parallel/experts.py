"""Experts split over ranks. Each token goes to the ranks that hold its experts, and comes back."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.model.layers.experts import Experts, Through


def split_experts(block: Experts, group: dist.ProcessGroup) -> None:
    """Leaves a block with only this rank's experts. Its weights must still be on the meta device."""
    count = block.arch.experts // group.size()
    held = slice(count * group.rank(), count * (group.rank() + 1))
    for name, stack in (("gate_up", block.gate_up), ("down", block.down)):
        if bias := stack.bias:  # Every rank keeps all experts' biases, so they are sharded with the layer instead.
            del stack.bias
            block.add_module(f"{name}_bias", vars(stack).setdefault("bias", bias))
        stack.held = held
        stack.weight = nn.Parameter(torch.empty_like(stack.weight[held]), requires_grad=False)

    def dispatch(through: Through, rows: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
        outgoing = torch.bincount(experts, minlength=block.arch.experts)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=group)
        sent, received = torch.stack([outgoing, incoming]).unflatten(1, (-1, count)).sum(2).tolist()
        arrived = _Exchange.apply(torch.cat([rows, weights], 1), sent, received, group)
        own = torch.arange(held.start, held.stop, device=rows.device).repeat(group.size())
        own = own.repeat_interleave(incoming, output_size=sum(received))
        # One more row, of weight 0: a rank that nobody chose must still take every step of the backward pass.
        own, order = F.pad(own, (0, 1), value=held.start).sort(stable=True)
        arrived = F.pad(arrived, (0, 0, 0, 1)).index_select(0, order)
        outputs = through(arrived[:, :-1].contiguous(), arrived[:, -1:], own)
        return _Exchange.apply(outputs.index_select(0, order.argsort()[:-1]), received, sent, group)

    block.dispatch = dispatch


class _Exchange(torch.autograd.Function):
    """An all-to-all exchange of rows, whose gradient goes back the way that they came."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(gradient, *ctx.way_back), None, None, None
