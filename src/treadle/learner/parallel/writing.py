"""Writes a sharded policy with `torch.distributed.checkpoint`: all ranks at once, each its own pieces."""

from collections.abc import Mapping
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from treadle.errors import TreadleError
from treadle.model.files.placing import TensorPiece

# For each rank. A file is put together in memory.
LEAST_FILE_BYTES = 2**25
MOST_FILES = 32


def write_pieces(
    pieces: Mapping[str, TensorPiece | None], wholes: Mapping[str, Tensor], folder: Path, group: dist.ProcessGroup
) -> None:
    """Writes this rank's pieces.

    `wholes` have the tensors' shapes. torch checks that the ranks' pieces cover them, and leaves out duplicates.
    """
    total = sum(whole.nbytes for whole in wholes.values())
    size = max(LEAST_FILE_BYTES * group.size(), total // MOST_FILES)
    filled = 0
    files = {}
    for name, whole in wholes.items():
        files[name] = 1 + filled // size
        filled += whole.nbytes
    writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    try:
        dcp.save({}, storage_writer=writer, planner=_Planner(pieces, wholes), process_group=group)
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        raise TreadleError(f"Rank {rank} could not write {folder}: {cause}. Is the disk full?") from None


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self, pieces: Mapping[str, TensorPiece | None], wholes: Mapping[str, Tensor]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces = {name: piece for name, piece in pieces.items() if piece}
        self._wholes = wholes

    def create_local_plan(self) -> SavePlan:
        items = []
        for name, (axis, start, tensor) in self._pieces.items():
            offsets = torch.Size(start if at == axis else 0 for at in range(tensor.ndim))
            chunk = ChunkStorageMetadata(offsets, tensor.shape)
            data = TensorWriteData(chunk, TensorProperties(tensor.dtype), self._wholes[name].shape)
            items.append(WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items)
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self._pieces[write_item.index.fqn].tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
