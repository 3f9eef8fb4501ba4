"""Runs the GPU path on torch's meta device, at any model's size, and counts what a card would do and hold."""

import inspect
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import gpu  # noqa: F401 (it skips these tests where there is no Triton)
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from treadle.engine.graphs import Graphs
from treadle.model.loading import Model, empty_decoder
from treadle.ops.resolving import Resolution, Resolved, candidates_for

META, aten = torch.device("meta"), torch.ops.aten
ALLOCATIONS = {aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided, aten.new_empty_strided}
VALUES = {aten._local_scalar_dense, aten.allclose, aten.equal}
BLOCK = 512  # CUDA's allocator rounds up to it.


class Count(TorchDispatchMode):
    """`events` has a "launch" for each kernel, and a "wait" wherever the host would stop for the card.

    What the host reads back is 0 or true. An operator whose output's size depends on values fails on this device.
    """

    def __init__(self):
        super().__init__()
        self.events, self.variants, self.graphs = [], set(), []
        self.live = self.peak = 0
        self._known = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options, kind = options or {}, function.overloadpacket
        inputs = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
        on_card = any(each.is_meta for each in inputs)
        if on_card and kind in VALUES:
            self.events.append("wait")
            return True if kind is not aten._local_scalar_dense or inputs[0].dtype == torch.bool else 0
        if on_card and kind is aten._to_copy and options.get("device", META).type == "cpu":
            self.events.append("wait")
            return torch.zeros(inputs[0].shape, dtype=options.get("dtype", inputs[0].dtype))
        if on_card and kind is aten.copy_ and inputs[0].is_cpu:
            self.events.append("wait")
            return inputs[0]
        if torch.is_inference_mode_enabled():  # There, composite operators arrive whole.
            with self:
                if (result := function.decompose(*arguments, **options)) is not NotImplemented:
                    return result
        result = function(*arguments, **options)
        outputs = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.is_meta]
        if outputs and any(each.is_cpu and each.ndim for each in inputs) and not options.get("non_blocking"):
            self.events.append("wait")  # A plain copy to a card returns when the card has caught up.
        elif (outputs or on_card) and not function.is_view and kind not in (*ALLOCATIONS, aten._unsafe_view):
            self.events.append("launch")
        for output in outputs:
            self._hold(output.untyped_storage())
        return result

    def launch(self, kernel, *arguments, **options):
        launching = {key: options.pop(key) for key in ("num_warps", "num_stages") if key in options}
        signature = inspect.signature(kernel.fn)
        compiled_in = [
            (name, value.dtype if isinstance(value, torch.Tensor) else value)
            for name, value in signature.bind(*arguments, **options).arguments.items()
            if isinstance(value, torch.Tensor) or "constexpr" in str(signature.parameters[name].annotation)
        ]
        self.variants.add((kernel.fn.__name__, *compiled_in, *launching.items()))
        self.events.append("launch")

    @contextmanager
    def phase(self):
        """Gives the events from here on, and starts the peak afresh."""
        self.events, self.peak = [], self.live
        yield self.events

    def _hold(self, storage):
        if (key := id(storage)) not in self._known:
            size = -(-storage.nbytes() // BLOCK) * BLOCK
            self._known.add(key)
            self.live += size
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._free, key, size)

    def _free(self, key, size):
        self._known.discard(key)
        self.live -= size


@contextmanager
def counting():
    """A mode holds for one thread, so enter this on the device thread."""
    count, start_graphs = Count(), Graphs.__init__

    def capture(graphs, step):
        before = len(count.events)
        step()
        count.graphs.append(count.events[before:])
        return lambda: count.events.append("launch")

    def flash(q, k, v, mask, scale, enable_gqa):  # On this device torch would take the way that holds every score.
        return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True, scale=scale)[0]

    def from_the_host(*arguments, **options):  # Its copy to the device is not dispatched.
        made = make_tensor(*arguments, **options)
        count.events += ["wait"] * made.is_meta
        return made

    make_tensor = torch.tensor
    with pytest.MonkeyPatch.context() as patch, count:
        patch.setattr(KernelInterface, "__getitem__", lambda k, _: lambda *a, **o: count.launch(k, *a, **o))
        patch.setattr(Graphs, "__init__", lambda graphs, device: start_graphs(graphs, torch.device("cuda")))
        patch.setattr(Graphs, "_capture", capture)
        patch.setattr("treadle.ops.reference.F", SimpleNamespace(**vars(F) | {"scaled_dot_product_attention": flash}))
        patch.setattr(
            "torch.nn.attention.bias.causal_lower_right", lambda *_: SimpleNamespace()
        )  # It cannot be made in a mode.
        patch.setattr(inspect.getmodule(torch.optim.Adam), "_device_dtype_check_for_fused", lambda *_, **__: None)
        patch.setattr(torch, "tensor", from_the_host)
        yield count


def meta_model(chat, card, dtype):
    """With the operators that the card would take if each passed its trial, and without fla, which reads values."""
    decoder = empty_decoder(chat, META, dtype, plain=True)
    candidates, _ = candidates_for(META, card, dtype, decoder.arch.sizes, exact=False)
    ours = {operator: [ops for ops in ranked if ops.name != "fla"] for operator, ranked in candidates.items()}
    ops = Resolved({operator: Resolution(ranked[0]) for operator, ranked in ours.items()})
    return Model(chat, type(decoder)(decoder.arch, ops, dtype).materialize(META))
