"""Cuts a stream of tensors into pieces of a bounded size, for sending or saving one at a time."""

from collections.abc import Iterable, Iterator

from torch import Tensor


def in_buckets(tensors: Iterable[tuple[str, Tensor]], size: float) -> Iterator[dict[str, Tensor]]:
    """It reads each tensor once and in order. One that is larger than `size` bytes goes alone."""
    bucket: dict[str, Tensor] = {}
    filled = 0
    for name, tensor in tensors:
        if bucket and filled + tensor.nbytes > size:
            yield bucket
            bucket, filled = {}, 0
        bucket[name], filled = tensor, filled + tensor.nbytes
    if bucket:
        yield bucket
