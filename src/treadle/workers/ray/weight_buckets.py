"""Weights in Ray's object store: in buckets, each with a checksum. They go from node to node, not by the trainer."""

import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
import safetensors.torch
from torch import Tensor

from treadle.errors import TreadleError
from treadle.model.excerpts import excerpt, excerpted_names
from treadle.runtime.buckets import in_buckets


@dataclass(frozen=True)
class BucketIndex:
    """What one bucket holds. It is small, so it travels apart from the bucket's bytes."""

    names: tuple[str, ...]
    checksum: int
    size: int
    excerpts: bytes
    """As safetensors. With them the trainer checks the samplers, and fetches no bucket."""


def fill_buckets(tensors: Iterable[tuple[str, Tensor]], megabytes: float) -> Iterator[tuple[BucketIndex, np.ndarray]]:
    copies = ((name, tensor.to("cpu", copy=True).contiguous()) for name, tensor in tensors)
    for bucket in in_buckets(copies, megabytes * 2**20):
        data = safetensors.torch.save(bucket)
        excerpts = safetensors.torch.save({name: excerpt(bucket[name]) for name in excerpted_names(bucket)})
        yield BucketIndex(tuple(bucket), zlib.crc32(data), len(data), excerpts), np.frombuffer(data, np.uint8)


class WeightBuckets(Mapping[str, Tensor]):
    """Fetches and checks a bucket when one of its tensors is asked for, and keeps only that one."""

    def __init__(self, buckets: Sequence[tuple[BucketIndex, Any]]) -> None:
        self._buckets = list(buckets)
        self._bucket_of = {name: index for index, (label, _) in enumerate(buckets) for name in label.names}
        self._open: dict[str, Tensor] = {}

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], megabytes: float) -> "WeightBuckets":
        if isinstance(tensors, WeightBuckets):
            return tensors
        return cls([(label, ray.put(data)) for label, data in fill_buckets(tensors.items(), megabytes)])

    @property
    def size(self) -> int:
        return sum(label.size for label, _ in self._buckets)

    def excerpts(self) -> dict[str, Tensor]:
        names = excerpted_names(self)
        indices = {self._bucket_of[name] for name in names}
        loaded = {index: safetensors.torch.load(self._buckets[index][0].excerpts) for index in indices}
        return {name: loaded[self._bucket_of[name]][name] for name in names}

    def __getitem__(self, name: str) -> Tensor:
        opened = self._open  # Another thread may open another bucket meanwhile.
        if name not in opened:
            label, reference = self._buckets[self._bucket_of[name]]
            data = ray.get(reference).tobytes()
            if zlib.crc32(data) != label.checksum:
                raise TreadleError(f"The weights were damaged on their way: the bucket with {name} fails its checksum.")
            opened = self._open = safetensors.torch.load(data)
        return opened[name]

    def __contains__(self, name: object) -> bool:
        return name in self._bucket_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._bucket_of)

    def __len__(self) -> int:
        return len(self._bucket_of)

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightBuckets, (self._buckets,)
