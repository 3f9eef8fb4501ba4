"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError

SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model"]
WEIGHT_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"


def model_folder(name: str, *, weights: bool = False, code: bool = False) -> Path:
    """The folder of a model. What is missing from the cache is downloaded; weights and code only on request."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _hub_folder(name, weights, code)
    if not (folder / "config.json").is_file():
        raise TreadleError(f"{name} is not a model: it has no config.json.")
    if weights and (missing := _missing_weights(folder)):
        raise TreadleError(f"{name} lacks {missing[0].name}. Weights must be safetensors; pickles are never loaded.")
    return folder


def weight_files(folder: Path) -> list[Path]:
    if not (folder / WEIGHT_INDEX).is_file():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(read_json(folder / WEIGHT_INDEX)["weight_map"].values()))]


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
    try:
        # The cache comes first, so that a resumed run keeps its model and needs no network.
        if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
            folder = Path(config).parent
            has_tokenizer = any((folder / file).is_file() for file in ("tokenizer.json", "tokenizer.model"))
            lacks_code = code and "auto_map" in read_json(Path(config)) and not any(folder.glob("*.py"))
            if has_tokenizer and not lacks_code and not (weights and _missing_weights(folder)):
                return folder
        patterns = SMALL_FILES + ["model*.safetensors"] * weights + ["*.py"] * code
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # The hub client's errors have no common base.
        cause = str(error).strip().partition("\n")[0]
        raise TreadleError(
            f"The model {name!r} is not a folder, and the Hugging Face hub did not give it ({cause}). "
            "Check the name; a gated model needs `hf auth login`."
        ) from error
