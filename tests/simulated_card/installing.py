"""Puts the simulation in torch's place, and takes it out again."""

import sys
import threading
from contextlib import contextmanager

import gpu
import pytest
import torch
import torch._dynamo  # It lists torch's functions when it is imported, and must find the real ones.
import torch.nn.attention.bias
from torch.utils._device import _device_constructors

from simulated_card import driver, launcher, tensors, tuning
from simulated_card.card import SimulatedCard, thread, unchecked
from simulated_card.rules import Rules
from treadle.ops import resolving
from treadle.runtime.cards import CARDS
from treadle.runtime.device import on_device_thread


@contextmanager
def simulate(model="H100", *, triton=True, trial=False):
    """Gives a `SimulatedCard`. `model` is a `Card`, or the name of one.

    Without `triton`, a model gets the fallback operators, which are far quicker here and use no graphs.
    Without `trial`, each operator passes its trial unseen: in the interpreter, that takes longer than a tiny run.
    """
    if not gpu.INTERPRETED:
        pytest.skip("This machine has a real card.")
    card = SimulatedCard(CARDS.get(model, model))
    _device_constructors()  # The same: it keeps its first answer.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SimulatedCard, "current", card)
        patch.setattr(resolving, "_verdicts", {})
        patch.setattr(torch.nn.attention.bias, "causal_lower_right", _causal_lower_right)
        tensors.install(patch)
        launcher.install(patch)
        tuning.install(patch)
        driver.install(patch, card)
        if not triton:
            patch.setitem(sys.modules, "treadle.ops.gpu.fused", None)
        if not trial:
            patch.setattr(resolving, "disagreement", lambda *_: None)
        with _rules_on_every_thread(patch):
            yield card
    assert not card.faults, "CUDA's rules were broken:\n" + "\n".join(card.faults)


def _causal_lower_right(*size, make=torch.nn.attention.bias.causal_lower_right):
    with unchecked():  # It is a subclass of Tensor that cannot be made under a dispatch mode.
        return make(*size)


@contextmanager
def _rules_on_every_thread(patch):
    """A dispatch mode holds for one thread. Treadle's device thread outlives a test, and the others start within it."""
    bootstrap = threading.Thread._bootstrap_inner

    def under_rules(new_thread):
        _enter()
        try:
            bootstrap(new_thread)
        finally:
            _leave()

    on_device_thread(_enter)()
    _enter()
    patch.setattr(threading.Thread, "_bootstrap_inner", under_rules)
    try:
        yield
    finally:
        _leave()
        on_device_thread(_leave)()


def _enter():
    thread.device = 0
    torch._C._push_on_torch_dispatch_stack(Rules())


def _leave():
    torch._C._pop_torch_dispatch_stack(None)
