"""Cuts a stream of tensors into pieces of a bounded size, for sending or saving one at a time."""

from collections.abc import Iterable, Iterator

from torch import Tensor


def in_buckets(tensors: Iterable[tuple[str, Tensor]], size: float) -> Iterator[dict[str, Tensor]]:
    """Groups named tensors, in order, into buckets of at most `size` bytes. A larger tensor goes alone."""
    bucket: dict[str, Tensor] = {}
    filled = 0
    for name, tensor in tensors:
        if bucket and filled + tensor.nbytes > size:
            yield bucket
            bucket = {}
            filled = 0
        bucket[name] = tensor
        filled += tensor.nbytes
    if bucket:
        yield bucket
