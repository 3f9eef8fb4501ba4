"""CUDA's rules for torch's operators. Each operator is checked and counted, and its results are given a place."""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_card.card import checking, thread, unchecked
from simulated_card.places import HOST, UNKNOWN, is_card, is_pinned, place_of, poison, put, storage_of, tensors_in

aten = torch.ops.aten
ALLOCATIONS = {aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided, aten.new_empty_strided}
NO_LAUNCH = {*ALLOCATIONS, aten._unsafe_view, aten._local_scalar_dense}
READS = {aten._local_scalar_dense, aten.equal, aten.allclose, aten.is_nonzero, aten.item}
READS |= {aten.nonzero, aten.masked_select, aten.bincount, aten._unique2, aten.unique_dim, aten.unique_consecutive}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
TAKE_HOST_SCALARS = {aten.fill_, aten.masked_fill, aten.masked_fill_, aten.index_fill, aten.index_fill_, aten.where}
TAKE_HOST_SCALARS |= {aten._foreach_mul_, aten._foreach_add_}
PRODUCTS = {aten.mm, aten.addmm, aten.bmm}


class Rules(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        card, options = checking(), options or {}
        if card is None or operator.namespace == "profiler":
            return operator(*arguments, **options)
        if _is_composite(operator):  # In inference mode these arrive whole.
            with self:
                result = operator.decompose(*arguments, **options)
            if result is not NotImplemented:
                return result
        kind = operator.overloadpacket
        inputs = tensors_in((*arguments, *options.values()))
        places = [place_of(tensor) for tensor in inputs]
        cards = {place for place in places if is_card(place)}
        if kind is aten.copy_ and cards and HOST in places:
            return _copy_across(card, *arguments, **options)
        if cards and thread.destination is None and kind is not aten.copy_:
            hosts = [tensor for tensor, place in zip(inputs, places, strict=True) if place == HOST]
            _check_devices(card, operator, arguments, cards, hosts)
            _check_arguments(card, operator, arguments)
            _count_waits(card, operator, arguments, options, hosts)
        if thread.graph and operator._schema.is_mutable:
            thread.graph.protect(inputs)

        result = operator(*arguments, **options)

        place = thread.destination
        if place is None:
            place = min(cards) if cards else HOST if HOST in places else UNKNOWN
        _place_results(kind, inputs, result, place)
        if place != HOST and not operator.is_view and kind not in NO_LAUNCH:
            card.launch(str(kind))
            if thread.graph:
                thread.graph.record(operator, arguments, options, result)
        return result


def _is_composite(operator):
    return torch.is_inference_mode_enabled() and _has_decomposition(operator)


@functools.cache
def _has_decomposition(operator):
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")


def _check_devices(card, operator, arguments, cards, hosts):
    if len(cards) > 1:
        card.fault(f"{operator}: expected all tensors to be on the same device, but found two cards")
    if hosts and not _may_mix(operator, arguments, hosts):
        card.fault(f"{operator}: expected all tensors to be on the same device, but found cuda and cpu")


def _may_mix(operator, arguments, hosts):
    """A card's tensor may be indexed from the host, and some operators take a host's scalar."""
    kind = operator.overloadpacket
    if kind in INDEXING:
        values_on_host = len(arguments) > 2 and place_of(arguments[2]) == HOST and arguments[2].ndim
        return place_of(arguments[0]) != HOST and not values_on_host
    if operator._schema.is_mutable and place_of(arguments[0]) == HOST:
        return False
    takes_scalars = torch.Tag.pointwise in operator.tags or kind in TAKE_HOST_SCALARS
    return takes_scalars and not any(tensor.ndim for tensor in hosts)


def _check_arguments(card, operator, arguments):
    """What the CPU's form of an operator accepts and CUDA's does not."""
    kind = operator.overloadpacket
    if kind in PRODUCTS and not arguments[1].is_floating_point():
        card.fault(f"{operator} is not implemented on CUDA for integers")
    if kind is aten._fused_adamw_:
        for group in zip(*arguments[:4], strict=True):
            if len({_layout(tensor) for tensor in group}) > 1:
                card.fault("params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout")


def _layout(tensor):
    strides = tuple(stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size != 1)
    return tensor.dtype, tensor.shape, strides


def _count_waits(card, operator, arguments, options, hosts):
    kind = operator.overloadpacket
    if kind in READS or (operator is aten.repeat_interleave.Tensor and options.get("output_size") is None):
        card.wait(operator)
    elif kind in INDEXING:
        masks = [index for index in tensors_in(arguments[1]) if index.dtype == torch.bool]
        fills = len(arguments) > 2 and len(masks) == 1 and place_of(arguments[2]) == HOST  # This is a masked_fill.
        if masks and not fills:
            card.wait(operator)
        elif any(tensor.ndim for tensor in hosts):
            card.wait(operator, reads=False)


def _copy_across(card, destination, source, non_blocking=False):
    if place_of(destination) == HOST:
        return _download(card, destination, source, non_blocking)
    if source.ndim and not non_blocking:
        card.wait("a copy from the host", reads=False)
    if thread.graph and source.ndim:
        card.fault("a graph would copy from the host's memory at each replay")
    if thread.graph:
        thread.graph.protect([destination])
        thread.graph.record(aten.copy_.default, (destination, source), {}, ())
    # The stream keeps its order, so an upload sees the downloads that were queued before it.
    card.deliver([each for each in card.downloads if storage_of(each[0]) is storage_of(source)])
    card.launch("upload")
    return aten.copy_.default(destination, source)


def _download(card, destination, source, non_blocking):
    if thread.graph:
        card.fault("a copy to the host: operation not permitted when stream is capturing")
    card.launch("download")
    if not (non_blocking and is_pinned(destination)):
        card.wait("a copy to the host")
        return aten.copy_.default(destination, source)
    with unchecked():
        card.downloads.append((destination.data, source.data.clone()))
    poison(destination)
    return destination


def _place_results(kind, inputs, result, place):
    known = {id(storage) for storage in map(storage_of, inputs)}
    for tensor in tensors_in([result]):
        storage = storage_of(tensor)
        if storage is None:
            continue
        if id(storage) not in known:
            put(storage, place)
            if is_card(place) and kind in ALLOCATIONS:
                poison(tensor)
            if thread.graph and place != HOST:
                thread.graph.pool[id(storage)] = storage
        elif is_card(place) and getattr(storage, "place", HOST) == UNKNOWN:
            put(storage, place)
