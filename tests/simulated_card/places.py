"""Where a tensor is: on the host, or on the card with some index. The tag is on its storage, so that views share it."""

import torch

from simulated_card.card import SimulatedCard, thread, unchecked

HOST = "host"
UNKNOWN = "unknown"
"""Made inside torch's C++ from no other tensor. It goes wherever it is first used."""

TensorBase = torch._C.TensorBase
real_device = TensorBase.device.__get__


def storage_of(tensor):
    """None for a tensor with no memory of its own, such as a meta tensor or a subclass."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return None
    with torch._C.DisableTorchFunction():
        if real_device(tensor).type != "cpu" or not torch._C._has_storage(tensor):
            return None
        return TensorBase.untyped_storage(tensor)


def place_of(tensor):
    storage = storage_of(tensor)
    return UNKNOWN if storage is None else getattr(storage, "place", HOST)


def is_card(place):
    return isinstance(place, int)


def on_card(tensor):
    return is_card(place_of(tensor))


def is_pinned(tensor):
    return getattr(storage_of(tensor), "pinned", False)


def put(storage, place):
    if is_card(place) and not is_card(getattr(storage, "place", HOST)):
        SimulatedCard.current.allocate(storage)
    storage.place = place


def place_named(device):
    """The place that a `device` argument asks for. None for the meta device."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda":
        return thread.device if device.index is None else device.index
    return HOST if device.type == "cpu" else None


def poison(tensor):
    """Fills it with what nobody could take for a result."""
    with unchecked(), torch.inference_mode():
        if tensor.is_floating_point():
            tensor.data.fill_(torch.nan)
        else:
            tensor.data.fill_(True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max // 2)


def tensors_in(values):
    """The tensors among an operator's arguments or results."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found
