"""Adapters as PEFT stores them."""

import json
from pathlib import Path

from treadle.errors import TreadleError
from treadle.hub import ADAPTER_CONFIG, read_json
from treadle.model.weights import read_tensors, write_tensors
from treadle.types import Weights

ADAPTER_WEIGHTS = "adapter_model.safetensors"
OTHER_ARITHMETIC = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens")


def write_peft(weights: Weights, base_model: str, folder: Path) -> None:
    factors = {name: tensor for name, tensor in weights.tensors.items() if name.endswith(".lora_B.weight")}
    assert weights.lora_alpha is not None
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": next(iter(factors.values())).shape[-1],
        "lora_alpha": int(weights.lora_alpha) if weights.lora_alpha % 1 == 0 else weights.lora_alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": sorted({name.split(".")[-3] for name in factors}),
    }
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
