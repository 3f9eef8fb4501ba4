"""AdamW over float32 masters."""

import math
import weakref
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from treadle.errors import GradientNotFinite
from treadle.types import AdamStep

MOMENTS = ("exp_avg", "exp_avg_sq")


class MasterAdamW:
    """AdamW for mixed precision.

    A 16-bit parameter gets a float32 master that gathers its gradients and takes its updates.

    In bfloat16 itself, an update below 1/256 of the weight would be rounded away.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.steps = 0
        self._masters: dict[Tensor, Tensor] = {}
        for parameter in parameters:
            parameter.requires_grad_()
            self._masters[parameter] = self._make_master(parameter)
        self._adam = torch.optim.AdamW(self._masters.values(), fused=True)

    def master(self, parameter: Tensor) -> Tensor:
        return self._masters[parameter].detach()

    def gradient(self, parameter: Tensor) -> Tensor:
        """The gradient so far, or zeros, so that a step whose rows were all skipped equals one that computed them."""
        master = self._masters[parameter]
        if master.grad is None:
            master.grad = torch.zeros_like(master)
        return master.grad

    def gradient_bytes(self) -> int:
        return sum(master.nbytes for master in self._masters.values())

    def take_gradients(self) -> list[Tensor | None]:
        """Removes the gradients so far, so that a pass that fails half way can be dropped without them."""
        taken = [holder.grad for holder in self._gradient_holders()]
        for holder in self._gradient_holders():
            holder.grad = None
        return taken

    @torch.no_grad()
    def add_gradients(self, taken: list[Tensor | None]) -> None:
        for holder, gradient in zip(self._gradient_holders(), taken, strict=True):
            if gradient is not None:
                holder.grad = gradient if holder.grad is None else gradient.add_(holder.grad)

    @torch.no_grad()
    def unscale(self, scale: float) -> bool:
        """Divides the gradients by `scale`, and says whether they are finite."""
        if gradients := self._local_gradients():
            torch._foreach_mul_(gradients, 1 / scale)
        return bool(torch.nn.utils.get_total_norm(gradients).isfinite())

    def moment(self, parameter: Tensor, name: str) -> Tensor:
        master = self._masters[parameter]
        if not self._adam.state[master]:
            state = {moment: torch.zeros_like(master) for moment in MOMENTS}
            self._adam.state[master] = {"step": torch.tensor(float(self.steps), device=master.device), **state}
        return self._adam.state[master][name]

    @torch.no_grad()
    def step(self, settings: AdamStep) -> float:
        """Clips the gradient and updates the weights. Returns the gradient's norm before clipping."""
        norm = self._gradient_norm()
        if not math.isfinite(norm):
            self.clear_gradients()
            raise GradientNotFinite("No update was made: the gradient is not finite. Check the loss and its rate.")
        if 0 < settings.clip < norm:
            torch.nn.utils.clip_grads_with_norm_(self._masters.values(), settings.clip, norm)
        self._adam.param_groups[0].update(
            lr=settings.lr, betas=settings.betas, eps=settings.eps, weight_decay=settings.weight_decay
        )
        self._adam.step()
        self.steps += 1
        self.clear_gradients()
        self.copy_masters_to_parameters()
        return float(norm)

    def clear_gradients(self) -> None:
        self._adam.zero_grad()

    def restart(self, steps: int) -> None:
        """Forgets the moments and gradients, and counts on from `steps`."""
        self.steps = steps
        self._adam.state.clear()
        self.clear_gradients()

    @torch.no_grad()
    def copy_masters_to_parameters(self) -> None:
        if narrow := [parameter for parameter, master in self._masters.items() if master is not parameter]:
            torch._foreach_copy_(narrow, [self._masters[parameter] for parameter in narrow])

    def _make_master(self, parameter: Tensor) -> Tensor:
        if parameter.dtype == torch.float32:
            return parameter
        master = parameter.detach().float()
        # The collector cannot see through a hook, so a strong reference would keep a dropped master for ever.
        parameter.register_post_accumulate_grad_hook(partial(_move_gradient, weakref.ref(master)))
        return master

    def _gradient_holders(self) -> Iterable[Tensor]:
        return self._masters.values()

    def _local_gradients(self) -> list[Tensor]:
        return [holder.grad for holder in self._gradient_holders() if holder.grad is not None]

    def _gradient_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm([self.gradient(parameter) for parameter in self._masters])


def _move_gradient(reference: "weakref.ref[Tensor]", parameter: Tensor) -> None:
    master = reference()
    if master is not None and parameter.grad is not None:
        # Taken first: if memory runs out below, a retry must not find it there and add to it.
        gradient = parameter.grad
        parameter.grad = None
        master.grad = gradient.float() if master.grad is None else master.grad.add_(gradient)
