"""Adapters as PEFT stores them."""

import json
from pathlib import Path

from treadle.errors import TreadleError
from treadle.model.config import target_of
from treadle.model.families.table import FAMILIES
from treadle.model.lora import PEFT_PREFIX, peft_rank
from treadle.model.weights import read_tensors, write_tensors
from treadle.runtime.hub import ADAPTER_CONFIG, model_folder, read_json
from treadle.types import Weights, read_routing

ADAPTER_WEIGHTS = "adapter_model.safetensors"
TRANSPOSED = ("gpt2", "openai-gpt")  # Their layers are Conv1D.
OTHER_ARITHMETIC = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens")


def write_peft(weights: Weights, base_model: str, folder: Path) -> None:
    assert weights.lora_alpha is not None
    shape = read_json(model_folder(base_model) / "config.json")
    routing = read_routing(shape)
    modules = {name.removeprefix(PEFT_PREFIX).rpartition(".lora_")[0] for name in weights.tensors}
    # Where there are experts, PEFT would take a bare `up_proj` to mean theirs too.
    targets = {
        module if routing and ".mlp." in module and target_of(module) != "experts" else target_of(module)
        for module in modules
    }
    if shape.get("model_type") not in FAMILIES:  # A bare name might match a vision tower's layers too.
        targets = modules
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": peft_rank(weights.tensors, routing.experts if routing else 0),
        "lora_alpha": int(weights.lora_alpha) if weights.lora_alpha % 1 == 0 else weights.lora_alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted(targets - {"experts"}),
    }
    if shape.get("model_type") in TRANSPOSED:
        config["fan_in_fan_out"] = True
    if "experts" in targets:
        config["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    write_tensors(weights.tensors, folder / ADAPTER_WEIGHTS)


def read_peft(folder: Path, version: int = 0) -> Weights:
    config = read_json(folder / ADAPTER_CONFIG)
    if config.get("peft_type") != "LORA":
        raise TreadleError(f"{folder} holds a {config.get('peft_type')} adapter. Only LoRA is supported.")
    if unsupported := [key for key in OTHER_ARITHMETIC if config.get(key)]:
        raise TreadleError(f"{folder} uses {unsupported[0]}, which is not supported. Merge it with PEFT first.")
    return Weights(
        tensors=dict(read_tensors([folder / ADAPTER_WEIGHTS])), version=version, lora_alpha=config["lora_alpha"]
    )
