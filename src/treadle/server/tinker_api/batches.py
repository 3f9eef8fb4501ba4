"""Turns a protobuf batch into the learner's rows, and their log-probs back into protobuf. All of it suits a thread."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from tinker.proto import tinker_public_pb2 as pb

from treadle.chat_api.refusals import Refusal
from treadle.errors import TreadleError
from treadle.server.service import Service
from treadle.server.tinker_api.chunks import Picture, join_chunks, unknown_chunk
from treadle.server.tinker_api.losses import TinkerLoss, choose_loss
from treadle.types import PassResult, Row, Scores

DTYPES = {pb.DTYPE_FLOAT32: np.float32, pb.DTYPE_INT64: np.int64, pb.DTYPE_INT32: np.int32}


@dataclass(frozen=True)
class TinkerBatch:
    loss: TinkerLoss
    rows: list[Row]
    shapes: list[tuple[int, ...]]
    """Of each datum's targets. One of shape [N, K] has K rows, which the learner runs through the model once."""


def parse(body: bytes) -> pb.ForwardBackwardRequest:
    try:
        return pb.ForwardBackwardRequest.FromString(body)
    except DecodeError as error:
        raise Refusal("The body is not a protobuf batch. SDKs that send JSON are too old: upgrade tinker.") from error


def read_batch(request: pb.ForwardBackwardRequest, service: Service) -> TinkerBatch:
    if request.head_losses:
        raise Refusal("This server does not support head_losses.")
    if texts := [name for name, value in request.loss_fn_config_v2.items() if value.HasField("text")]:
        raise Refusal(f"The setting {texts[0]!r} of a loss must be a number.")
    settings = {**request.loss_fn_config, **{name: value.number for name, value in request.loss_fn_config_v2.items()}}
    batch = TinkerBatch(choose_loss(request.loss_fn, settings), [], [])
    room = service.limits.body_mb * 2**20
    for index, datum in enumerate(request.data):
        try:
            tokens, images = join_chunks(map(_chunk, datum.model_input), service)
            if not len(tokens):
                raise Refusal("It has no tokens.")
            service.check_length(len(tokens))
            shape = _shape(datum, len(tokens), request.loss_fn, batch.loss, service.limits.top_logprobs)
            room -= 4 * math.prod(shape) * len(datum.loss_fn_inputs)
            if room < 0:
                raise Refusal("With its sparse tensors filled in, the batch is over limits.body_mb.")
            if len(batch.rows) >= service.limits.rows:
                raise Refusal(f"The chunk is over {service.limits.rows} rows (limits.rows).")
            inputs = {name: _dense(each, shape) for name, each in datum.loss_fn_inputs.items()}
            batch.rows.extend(_rows(tokens, images, inputs))
        except (TreadleError, ValueError, IndexError) as error:  # NumPy raises the last two when sizes disagree.
            raise Refusal(f"Datum {index} of its chunk cannot be used: {error}") from error
        batch.shapes.append(shape)
    return batch


def write_output(batch: TinkerBatch, result: PassResult) -> bytes:
    columns = [logprobs[1:] for logprobs in result.logprobs]
    loss = result.metrics.get("loss")
    if loss is None:
        loss = sum(_forward_loss(batch.loss, row, scored) for row, scored in zip(batch.rows, columns, strict=True))
    output = pb.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics={"loss:sum": loss})
    unread = iter(columns)
    for _, *trailing in batch.shapes:
        data = np.stack([next(unread) for _ in range(math.prod(trailing))], axis=1).tobytes()
        offsets = np.array([0, len(data)], np.int64).tobytes()
        logprobs = pb.BatchedTensor(data=data, offsets=offsets, dtype=pb.DTYPE_FLOAT32, trailing_shape=trailing)
        output.loss_fn_outputs.add(fields={"logprobs": logprobs}, num_datums=1)
    return output.SerializeToString()


def _forward_loss(loss: TinkerLoss, row: Row, scored: np.ndarray) -> float:
    """One row's loss, which a pass with no backward half has not computed."""
    logprobs = torch.from_numpy(scored)
    inputs = {name: torch.from_numpy(values[1:]) for name, values in row.inputs.items()}
    zeros = torch.zeros_like(logprobs)
    return float(loss(Scores(logprobs=logprobs, entropy=zeros, inputs=inputs, row=zeros.long(), rows=1))[0])


def _chunk(chunk: pb.Chunk) -> np.ndarray | Picture:
    kind = chunk.WhichOneof("chunk")
    if kind == "encoded_text":
        return np.frombuffer(chunk.encoded_text.tokens, np.int32)
    if kind != "image":
        raise unknown_chunk(kind)
    if chunk.image.HasField("override_dimensions"):
        raise Refusal("This server does not support override_dimensions. Resize the image before sending it.")
    return Picture(chunk.image.data, chunk.image.expected_tokens or None)


def _shape(datum: pb.Datum, length: int, name: str, loss: TinkerLoss, most_targets: int) -> tuple[int, ...]:
    tensors = datum.loss_fn_inputs
    wanted = sorted({"target_tokens", *loss.inputs})
    if sorted(tensors) != wanted:
        raise Refusal(f"Its loss_fn_inputs are {sorted(tensors)}, but {name} takes {wanted}.")
    if tensors["target_tokens"].dtype not in (pb.DTYPE_INT64, pb.DTYPE_INT32):
        raise Refusal("Its target_tokens must be integers.")
    shapes = {key: tuple(tensors[key].shape) or (length,) for key in wanted}
    shape = shapes["target_tokens"]
    if len({*shapes.values()}) > 1 or shape[0] != length or len(shape) > (2 if name == "cross_entropy" else 1):
        raise Refusal(f"It has {length} tokens, and inputs of shapes {shapes}. Only cross_entropy also takes [N, K].")
    if len(shape) == 2 and not 1 <= shape[1] <= most_targets:
        raise Refusal(f"A position can have 1 to {most_targets} targets (limits.top_logprobs).")
    return shape


def _dense(tensor: pb.Tensor, shape: tuple[int, ...]) -> np.ndarray:
    """A dense or sparse tensor as an array of shape [N, K], where K may be 1."""
    dtype = DTYPES.get(tensor.dtype)
    if dtype is None:
        raise Refusal("This server takes tensors of float32, int32 and int64.")
    shape = shape[0], math.prod(shape[1:])
    if not tensor.HasField("sparse_csr"):
        return np.frombuffer(tensor.dense, dtype).reshape(shape)
    sparse = tensor.sparse_csr
    dense = np.zeros(shape, dtype)
    values = np.frombuffer(sparse.values, dtype)
    columns = np.frombuffer(sparse.col_indices, np.int64)
    starts = np.frombuffer(sparse.crow_indices, np.int64)
    dense[np.searchsorted(starts, np.arange(len(values)), side="right") - 1, columns] = values
    return dense


def _rows(tokens: np.ndarray, images: tuple[bytes, ...], inputs: dict[str, np.ndarray]) -> list[Row]:
    """A datum as the learner's rows, one for each column of its targets.

    A datum's entry i is about what follows token i, and a row's is about token i itself, so all moves along one.
    """
    padded = np.append(tokens, 0).astype(np.int64)
    mask = np.arange(len(padded)) > 0
    shifted = {name: np.pad(values.T, ((0, 0), (1, 0))) for name, values in inputs.items()}
    all_targets = shifted.pop("target_tokens")
    return [
        Row(
            tokens=padded,
            mask=mask,
            images=images,
            targets=targets.astype(np.int64),
            inputs={name: values[column].astype(np.float32) for name, values in shifted.items()},
        )
        for column, targets in enumerate(all_targets)
    ]
