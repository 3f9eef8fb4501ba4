"""The files of a saved policy, and its manifest."""

import json
from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from treadle.errors import TreadleError, check_format
from treadle.model.config import LoraConfig
from treadle.runtime.hub import read_json

FORMAT, UNSHARDED_FORMAT = 2, 1
"""In format 2, a folder of the ranks' pieces takes the place of each tensor file."""
MANIFEST, WEIGHTS, OPTIMIZER = "policy.json", "weights.safetensors", "optimizer.safetensors"


def write_manifest(folder: Path, lora: LoraConfig, value_head: bool, updates: int, *, sharded: bool = False) -> None:
    shape = lora.model_dump(mode="json", exclude={"init"})
    manifest = {
        "format": FORMAT if sharded else UNSHARDED_FORMAT,
        "updates": updates,
        "lora": shape,
        "value_head": value_head,
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2))


def read_manifest(folder: Path) -> tuple[LoraConfig, bool, int]:
    """The policy's shape, whether it has a value head, and the number of updates that it has had."""
    manifest = read_json(folder / MANIFEST)
    check_format(folder / MANIFEST, manifest.get("format"), FORMAT)
    try:
        return LoraConfig.model_validate(manifest["lora"]), manifest["value_head"], manifest["updates"]
    except (KeyError, ValidationError) as error:
        raise TreadleError(f"{folder / MANIFEST} is damaged: it lacks the policy's shape.") from error


def pieces_folder(folder: Path, which: str) -> Path:
    return folder / Path(which).stem


def files_of(folder: Path, which: str) -> list[Path]:
    """Those that hold `WEIGHTS` or `OPTIMIZER`."""
    return sorted(pieces_folder(folder, which).glob("*.safetensors")) or [folder / which]


def file_fault(path: Path) -> str | None:
    """Why a policy's file is not whole. Only a tensor file's header is read."""
    if not path.is_file():
        return "is missing"
    try:
        read_json(path) if path.suffix == ".json" else safe_open(path, "numpy")
    except (TreadleError, SafetensorError):
        return "is cut short or damaged" if path.stat().st_size else "is empty"
    return None
