"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError

SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]
WEIGHTS, WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"
PINNED = "TREADLE_PINNED_MODEL"
QUANTIZED_BASE = "quantized_base.json"
ADAPTER_CONFIG = "adapter_config.json"


def model_folder(name: str, *, weights: bool = False, code: bool = False) -> Path:
    """The folder of a model. What is missing from the cache is downloaded; weights and code only on request."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _hub_folder(name, weights, code)
    if (folder / ADAPTER_CONFIG).is_file():  # transformers would put it on the model, and say nothing.
        raise TreadleError(
            f"{name} holds an adapter ({ADAPTER_CONFIG}). Set model to a folder with its base alone, and lora.init to "
            "this one."
        )
    if not (folder / "config.json").is_file():
        raise TreadleError(f"{name} is not a model: it has no config.json.")
    if weights and (missing := _missing_weights(folder)):
        raise TreadleError(f"{name} lacks {missing[0].name}. Weights must be safetensors; pickles are never loaded.")
    return folder


def pinned_revision(name: str) -> dict[str, str]:
    """An environment variable that makes another machine take the very files of a hub model that this one has."""
    return {} if Path(name).expanduser().is_dir() else {PINNED: f"{name}@{model_folder(name).name}"}


def weight_files(folder: Path) -> list[Path]:
    """Those that transformers would read. It takes a whole file before an index, which may be left from before."""
    usual = WEIGHT_INDEX if (folder / WEIGHT_INDEX).is_file() and not (folder / WEIGHTS).is_file() else WEIGHTS
    path = folder / (read_json(folder / "config.json").get("transformers_weights") or usual)
    if path.suffix != ".json" or not path.is_file():
        return [path]
    if not isinstance(shards := read_json(path).get("weight_map"), dict):
        raise TreadleError(f"{path} has no weight_map. Save or download the model again.")
    return [folder / name for name in sorted(set(shards.values()))]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise TreadleError(f"{path} cannot be read as a JSON object: {error}") from error


def _missing_weights(folder: Path) -> list[Path]:
    return [path for path in weight_files(folder) if not path.is_file()]


def _hub_folder(name: str, weights: bool, code: bool) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    if name.count("/") > 1 or name.startswith((".", "/", "~")):
        raise TreadleError(f"The model folder {name} does not exist.")
    pinned, _, commit = os.environ.get(PINNED, "").rpartition("@")
    revision = commit if pinned == name else None
    try:
        # The cache comes first, so that a resumed run keeps its model and needs no network.
        if isinstance(config := try_to_load_from_cache(name, "config.json", revision=revision), str):
            revision = (folder := Path(config).parent).name
            has_tokenizer = any((folder / file).is_file() for file in ("tokenizer.json", "tokenizer.model"))
            lacks_code = code and "auto_map" in read_json(Path(config)) and not any(folder.glob("*.py"))
            if has_tokenizer and not lacks_code and not (weights and _missing_weights(folder)):
                return folder
        patterns = SMALL_FILES + ["model*.safetensors"] * weights + ["*.py"] * code
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))
        if weights and (folder / "config.json").is_file() and (others := _missing_weights(folder)):
            snapshot_download(name, revision=folder.name, allow_patterns=[path.name for path in others])
        return folder
    except Exception as error:  # The hub client's errors have no common base.
        cause = str(error).strip().partition("\n")[0]
        raise TreadleError(
            f"The model {name!r} is not a folder, and the Hugging Face hub did not give it ({cause}). "
            "Check the name; a gated model needs `hf auth login`."
        ) from error
