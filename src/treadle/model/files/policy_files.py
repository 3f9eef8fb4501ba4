"""The files of a saved policy, and its manifest."""

import json
from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from treadle.errors import TreadleError, check_format
from treadle.model.config import LoraConfig
from treadle.runtime.hub import QUANTIZED_BASE, read_json

UNSHARDED_FORMAT = 1
FORMAT = 2
"""In format 2, a folder of the ranks' pieces takes the place of each tensor file."""
QUANTIZED_BASE_FORMAT = 1
MANIFEST = "policy.json"
WEIGHTS = "weights.safetensors"
OPTIMIZER = "optimizer.safetensors"


def write_manifest(folder: Path, lora: LoraConfig, value_head: bool, updates: int, *, sharded: bool = False) -> None:
    shape = lora.model_dump(mode="json", exclude={"init"})
    manifest = {
        "format": FORMAT if sharded else UNSHARDED_FORMAT,
        "updates": updates,
        "lora": shape,
        "value_head": value_head,
    }
    if lora.init:  # It has the layers of the adapter that it began as, whatever `lora.targets` would mean.
        manifest["own_layers"] = True
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2))


def read_manifest(folder: Path) -> tuple[LoraConfig, bool, int]:
    """The policy's shape, whether it has a value head, and the number of updates that it has had."""
    manifest = read_json(folder / MANIFEST)
    check_format(folder / MANIFEST, manifest.get("format"), FORMAT)
    try:
        return LoraConfig.model_validate(manifest["lora"]), manifest["value_head"], manifest["updates"]
    except (KeyError, ValidationError) as error:
        raise TreadleError(f"{folder / MANIFEST} is damaged: it lacks the policy's shape.") from error


def with_saved_layers(lora: LoraConfig, folder: Path) -> LoraConfig:
    """What makes a policy with a place for each of the tensors in `folder`, whose manifest has `lora`."""
    if not read_json(folder / MANIFEST).get("own_layers"):
        return lora
    return lora.model_copy(update={"init": str(folder)})


def note_quantized_base(folder: Path, quantize: str) -> None:
    note = {"format": QUANTIZED_BASE_FORMAT, "quantize": quantize}
    (folder / QUANTIZED_BASE).write_text(json.dumps(note, indent=2) + "\n")


def quantized_base(folder: Path) -> str | None:
    """How an adapter's base was rounded, where no run's config says: by a server, or for an exported adapter."""
    path = folder / QUANTIZED_BASE
    if not path.is_file():
        return None
    note = read_json(path)
    check_format(path, note.get("format"), QUANTIZED_BASE_FORMAT)
    return note["quantize"]


def pieces_folder(folder: Path, which: str) -> Path:
    return folder / Path(which).stem


def files_of(folder: Path, which: str) -> list[Path]:
    """The files that hold `WEIGHTS` or `OPTIMIZER`."""
    return sorted(pieces_folder(folder, which).glob("*.safetensors")) or [folder / which]


def file_fault(path: Path) -> str | None:
    """Why a policy's file is not whole. Only a tensor file's header is read."""
    if not path.is_file():
        return "is missing"
    try:
        if path.suffix == ".json":
            read_json(path)
        else:
            safe_open(path, "numpy")
    except (TreadleError, SafetensorError):
        return "is cut short or damaged" if path.stat().st_size else "is empty"
    return None
