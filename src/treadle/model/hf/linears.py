"""Finds the linear layers of a transformers model that LoRA can adapt, and what `lora.targets` calls them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from treadle.errors import TreadleError
from treadle.model.config import TARGET_GROUPS, LoraConfig
from treadle.ops import LowRank

_MLP_PARTS = {"mlp", "ffn", "feed_forward", "shared_mlp", "mlp_block", "block_sparse_moe", "fc1", "fc2"}
_NEVER = {"experts", "router", "gate", "shared_expert_gate"}
_ALIASES = {
    "attention": {
        ("q_proj", "k_proj", "v_proj"): ("c_attn", "qkv_proj", "query_key_value", "Wqkv"),
        ("o_proj",): ("c_proj", "out_proj", "dense"),
    },
    "mlp": {
        ("gate_proj", "up_proj"): ("gate_up_proj",),
        ("up_proj",): ("c_fc", "fc1", "fc_in", "dense_h_to_4h"),
        ("down_proj",): ("c_proj", "fc2", "fc_out", "dense_4h_to_h"),
    },
}


@dataclass(frozen=True, eq=False)
class Linear:
    name: str
    module: nn.Module
    roles: frozenset[str]
    """The projections that it stands for. It is adapted when all of them are targets."""

    @property
    def weight(self) -> Tensor:
        """As [outputs, inputs]. GPT-2's Conv1D keeps it the other way round."""
        weight = self.module.get_parameter("weight")
        return weight if isinstance(self.module, nn.Linear) else weight.T

    def columns(self) -> dict[str, slice]:
        return {self.name: slice(0, len(self.weight))}


def find_linears(model: nn.Module, blocks: str) -> Iterator[Linear]:
    """Whatever mixes tokens counts as `attention`, a convolution or a state-space layer too."""
    from transformers.pytorch_utils import Conv1D

    for name, module in model.get_submodule(blocks).named_modules(prefix=blocks):
        parent, _, leaf = name.rpartition(".")
        path = set(name.removeprefix(blocks).split("."))
        if not isinstance(module, nn.Linear | Conv1D) or path & _NEVER:
            continue
        if hasattr(model.get_submodule(parent), "A_log") and not leaf.startswith("in_proj"):
            continue  # A state-space layer's kernels read these weights directly, which would skip an adapter.
        group = "mlp" if path & _MLP_PARTS else "attention"
        aliased = (roles for roles, names in _ALIASES[group].items() if leaf in names)
        roles = (leaf,) if leaf in TARGET_GROUPS[group] else next(aliased, TARGET_GROUPS[group])
        yield Linear(name, module, frozenset(roles))


def choose_linears(linears: Mapping[str, Linear], config: LoraConfig) -> set[str]:
    wanted = config.modules()
    chosen = [linear for linear in linears.values() if linear.roles <= wanted]
    covered = {role for linear in chosen for role in linear.roles}
    for target in config.targets:
        if target not in TARGET_GROUPS and target not in covered:
            fused = next((linear for linear in linears.values() if target in linear.roles), None)
            why = f"{fused.name} holds {', '.join(sorted(fused.roles))} as one" if fused else "it has no such layers"
            raise TreadleError(
                f"lora.targets has {target}, which this model cannot adapt: {why}. Use attention or mlp."
            )
    return {linear.name for linear in chosen}


@contextmanager
def adapted(linears: Mapping[str, Linear], updates: Mapping[str, LowRank]) -> Iterator[None]:
    """Adds the updates to their layers' outputs for a while. The model keeps no trace of them."""
    with ExitStack() as hooks:
        for name, update in updates.items():
            hooks.enter_context(linears[name].module.register_forward_hook(partial(_add_update, update)))
        yield


def _add_update(update: LowRank, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    low = F.linear(inputs[0], update.a.to(inputs[0].dtype)) * update.scale
    return output + F.linear(low, update.b[0].to(low.dtype))
