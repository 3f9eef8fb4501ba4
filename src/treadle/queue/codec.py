"""A trajectory as bytes: MessagePack, with arrays as raw little-endian data."""

from typing import Any

import msgspec
import numpy as np

from treadle.types import Trajectory, Turn

_ARRAYS = {"tokens": "<i4", "mask": "?", "logprobs": "<f4", "versions": "<i4"}


def encode(trajectory: Trajectory) -> bytes:
    fields = dict(vars(trajectory))
    for name, dtype in _ARRAYS.items():
        fields[name] = np.ascontiguousarray(fields[name], dtype).data
    if (routes := trajectory.routes) is not None:
        fields["routes"] = [routes.dtype.str, routes.shape, routes.tobytes()]
    return msgspec.msgpack.encode(fields, enc_hook=_plain_number)


def decode(payload: bytes) -> Trajectory:
    fields = msgspec.msgpack.decode(payload)
    for name, dtype in _ARRAYS.items():
        fields[name] = np.frombuffer(bytearray(fields[name]), dtype)
    if fields["routes"] is not None:
        dtype, shape, data = fields["routes"]
        fields["routes"] = np.frombuffer(bytearray(data), dtype).reshape(shape)
    fields["turns"] = tuple(Turn(**turn) for turn in fields["turns"])
    return Trajectory(**fields)


def _plain_number(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"A trajectory cannot store a {type(value).__name__}")
