"""The parts of torch that name a device: a tensor's `device`, its transfers, and the functions that make tensors."""

import functools

import torch
from torch.utils._device import DeviceContext

from simulated_card.card import checking, setting, thread, unchecked
from simulated_card.places import (
    HOST,
    UNKNOWN,
    TensorBase,
    is_card,
    is_pinned,
    on_card,
    place_named,
    place_of,
    put,
    real_device,
    storage_of,
)

FACTORIES = "zeros ones empty full arange linspace eye rand randn randint randperm empty_strided scalar_tensor"
LIKE_FACTORIES = "zeros_like ones_like empty_like full_like rand_like randn_like"
NEW_METHODS = "new_zeros new_ones new_empty new_full"


def install(patch):
    attributes = {
        "device": property(_device),
        "is_cuda": property(lambda tensor: _device(tensor).type == "cuda"),
        "is_cpu": property(lambda tensor: _device(tensor).type == "cpu"),
        "to": _to,
        "cpu": lambda tensor, **options: _to(tensor, "cpu", **options),
        "cuda": lambda tensor, device="cuda", **options: _to(tensor, device, **options),
        "pin_memory": _pin_memory,
        "is_pinned": is_pinned,
        "numpy": _numpy,
        "tolist": _tolist,
        "new_tensor": _new_tensor,
        **{name: _factory(getattr(TensorBase, name), like=True) for name in NEW_METHODS.split()},
    }
    for name, value in attributes.items():
        patch.setattr(torch.Tensor, name, value)
    for name in FACTORIES.split():
        patch.setattr(torch, name, _factory(getattr(torch, name), like=False))
    for name in LIKE_FACTORIES.split():
        patch.setattr(torch, name, _factory(getattr(torch, name), like=True))
    for name in ("tensor", "as_tensor", "asarray"):
        patch.setattr(torch, name, _from_data(getattr(torch, name)))


def _device(tensor):
    place = place_of(tensor)
    return torch.device("cuda", place) if is_card(place) and checking() else real_device(tensor)


def _to(tensor, *arguments, copy=False, **options):
    if not checking() or storage_of(tensor) is None:
        return TensorBase.to(tensor, *arguments, copy=copy, **options)
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **options)
    if arguments and isinstance(arguments[0], torch.Tensor):
        device = arguments[0].device
    dtype, layout, here = dtype or tensor.dtype, layout or torch.preserve_format, place_of(tensor)
    there = here if device is None else place_named(device)
    if there is None:
        return TensorBase.to(tensor, device, dtype)
    if there == here or (here, there) == (UNKNOWN, HOST):
        return TensorBase.to(tensor, dtype=dtype, copy=copy, memory_format=layout)
    return _Transfer.apply(tensor, there, dtype, layout, non_blocking)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, place, dtype, layout, non_blocking):
        ctx.origin = place_of(tensor), tensor.dtype
        with setting("destination", place):
            moved = torch.empty_like(tensor, dtype=dtype, memory_format=layout)
        if non_blocking and place == HOST:
            checking().pin(storage_of(moved))
        if thread.graph and place_of(tensor) == HOST:
            checking().fault("a copy from the host: operation not permitted when stream is capturing")
        return moved.copy_(tensor, non_blocking)

    @staticmethod
    def backward(ctx, gradient):
        return _Transfer.apply(gradient, *ctx.origin, torch.preserve_format, False), None, None, None, None


def _default_device():
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, DeviceContext)), "cpu")


def _factory(make, *, like):
    """With `like`, the tensor goes where its first argument is, unless a device is named."""

    @functools.wraps(make)
    def call(*arguments, **options):
        card, device = checking(), options.get("device")
        if card is None:
            return make(*arguments, **options)
        pinned = options.pop("pin_memory", False)
        place = thread.destination
        if device is not None or not like:
            place = place_named(_default_device() if device is None else device)
        if is_card(place):
            options["device"] = "cpu"
            if options.get("generator") is not None:
                card.fault("Expected a 'cuda' device type for generator but found 'cpu'")
        with setting("destination", place):
            made = make(*arguments, **options)
        if pinned:
            _pin(card, made)
        return made

    return call


def _from_data(make):
    """The values are put together on the host, and then copied."""

    @functools.wraps(make)
    def call(data, *arguments, device=None, **options):
        card = checking()
        if card is None:
            return make(data, *arguments, device=device, **options)
        if device is None:
            device = data.device if isinstance(data, torch.Tensor) else _default_device()
        pinned, trains = options.pop("pin_memory", False), options.pop("requires_grad", False)
        if isinstance(data, torch.Tensor):
            made = make(data, *arguments, device=real_device(data), **options)
        else:
            with unchecked():
                made = make(data, *arguments, device="cpu", **options)
            put(storage_of(made), HOST)
        if pinned:
            _pin(card, made)
        made = _to(made, device)
        return made.requires_grad_() if trains else made

    return call


def _new_tensor(tensor, data, *, dtype=None, device=None, **options):
    return torch.tensor(data, dtype=dtype or tensor.dtype, device=device or tensor.device, **options)


def _pin(card, tensor):
    if on_card(tensor):
        card.fault("only dense CPU tensors can be pinned")
    card.pin(storage_of(tensor))
    return tensor


def _pin_memory(tensor):
    if any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True)):
        checking().fault("pin_memory: more than one element of the written-to tensor refers to a single location")
    return tensor if is_pinned(tensor) else _pin(checking(), tensor.clone())


def _numpy(tensor, *, force=False):
    card = checking()
    if card and on_card(tensor):
        if not force:
            card.fault("can't convert cuda device type tensor to numpy", TypeError)
        tensor = tensor.detach().cpu()
    with unchecked():
        return TensorBase.numpy(tensor, force=force)


def _tolist(tensor):
    card = checking()
    if card and on_card(tensor):
        card.wait("tolist")
    with unchecked():
        return TensorBase.tolist(tensor)
