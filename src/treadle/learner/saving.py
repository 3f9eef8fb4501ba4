"""A policy on disk: safetensors and JSON, under names that do not depend on how the decoder fuses or shards."""

from functools import partial
from pathlib import Path

from torch import Tensor

from treadle.learner.optimizer import MOMENTS
from treadle.learner.policy import Policy
from treadle.model.files.policy_files import OPTIMIZER, WEIGHTS, read_manifest, write_manifest
from treadle.model.files.stored_tensors import StoredTensors
from treadle.model.files.weights import check_complete, fill, write_tensors


def save_policy(policy: Policy, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(policy.all_views(policy.optimizer.master), folder / WEIGHTS)
    write_tensors(_moments(policy), folder / OPTIMIZER)
    write_manifest(folder, policy.lora, policy.value_head is not None, policy.optimizer.steps)


def load_policy(policy: Policy, folder: Path, optimizer: bool) -> None:
    *_, updates = read_manifest(folder)
    masters = policy.all_views(policy.optimizer.master)
    weights = StoredTensors(folder, WEIGHTS)
    moments = StoredTensors(folder, OPTIMIZER) if optimizer else None
    check_complete(masters, weights.blanks, str(folder / WEIGHTS))
    fill(masters, weights.items(), str(folder / WEIGHTS))
    policy.optimizer.copy_masters_to_parameters()
    policy.optimizer.restart(updates if optimizer else 0)
    if moments is not None:
        fill(_moments(policy), moments.items(), str(folder / OPTIMIZER))


def _moments(policy: Policy) -> dict[str, Tensor]:
    return {
        f"{name}.{moment}": view
        for moment in MOMENTS
        for name, view in policy.all_views(partial(policy.optimizer.moment, name=moment)).items()
    }
