"""How a learner's ranks divide the work. It is applied to a model from outside, so no layer knows of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard


@dataclass(frozen=True)
class ParallelDims:
    device_type: str
    shard: int
    """Ranks that each hold a share of every weight, and train on rows of their own."""

    @cached_property
    def mesh(self) -> DeviceMesh:
        return init_device_mesh(self.device_type, (self.shard,))

    def apply(self, model: Any) -> None:
        policy = MixedPrecisionPolicy(param_dtype=model.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in (*model.layers, model):
            fully_shard(module, mesh=self.mesh, mp_policy=policy)
