"""The messages of Treadle's own clients: MessagePack, with arrays as raw bytes and tensors as safetensors."""

from typing import Any, TypeVar

import msgspec
import numpy as np

from treadle.errors import TreadleError
from treadle.types import AdamStep, Row, SamplingParams

T = TypeVar("T")

PREFIX = "/treadle/v1"
ERROR_HEADER = "x-treadle-error"
_DTYPES = ("|b1", "|u1", "<i2", "<i4", "<i8", "<f4", "<f8")


class Message(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class Welcome(msgspec.Struct):
    session: str
    dtype: str
    session_seconds: float
    body_mb: float
    quantize: str | None = None


class Draw(Message):
    snapshot: str | None
    prompt: list[int]
    params: SamplingParams


class Publish(Message):
    """Weights for a snapshot: a policy's own, or tensors."""

    into: str | None
    version: int
    policy: str | None = None
    tensors: bytes = b""
    lora_alpha: float = 1.0


class Create(Message):
    lora: dict[str, Any]
    seed: int
    value_head: bool


class Score(Message):
    """A request to score rows. With `backward`, their inputs are the loss's gradient by the scores of those names."""

    policy: str | None
    rows: list[Row]
    backward: bool = False


class Update(Message, omit_defaults=True):
    policy: str
    step: AdamStep
    after_failure: bool = False
    """A `forward_backward` failed, perhaps before the server could tell whose it was. So the update is refused."""


class Saved(Message):
    weights: bytes
    optimizer: bytes | None
    updates: int


def encode(message: object) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=_encode_array)


def decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(data, type=kind, dec_hook=_decode_array)
    except msgspec.DecodeError as error:
        raise TreadleError(f"The message is malformed: {error}") from error


def _encode_array(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return [value.dtype.str, value.shape, value.tobytes()]


def _decode_array(_: type, value: Any) -> np.ndarray:
    dtype, shape, data = value
    if dtype not in _DTYPES or not isinstance(data, bytes):
        raise ValueError(f"an array must be bytes of one of the types {_DTYPES}")
    return np.frombuffer(bytearray(data), dtype).reshape(shape)
