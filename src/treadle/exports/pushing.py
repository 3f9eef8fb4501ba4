"""Uploads an export to the Hugging Face hub."""

import json
import logging
import shlex
import shutil
import tempfile
from pathlib import Path

from treadle.errors import TreadleError
from treadle.runtime.hub import ADAPTER_CONFIG, read_json

log = logging.getLogger(__name__)


def open_repository(name: str, *, public: bool) -> str:
    """Before the export, so that a wrong name or token costs no time. Returns the repository's full name."""
    from huggingface_hub import HfApi

    try:
        name = HfApi().create_repo(name, private=not public, exist_ok=True).repo_id
        is_public = not HfApi().model_info(name).private
    except Exception as error:  # The hub client's errors have no common base.
        remedy = "Check the name, and run `hf auth login` with a token that may write."
        raise TreadleError(f"The hub did not open {name}: {_cause(error)} {remedy}") from error
    if is_public != public:
        remedy = "Add --public to push to it." if is_public else "Leave --public out, or change that on the hub."
        raise TreadleError(f"{name} exists already, and is {'public' if is_public else 'private'}. {remedy}")
    return name


def upload(folder: Path, name: str) -> None:
    """An adapter names its base. If that is a folder, the name stays on this machine."""
    adapter = read_json(folder / ADAPTER_CONFIG) if (folder / ADAPTER_CONFIG).is_file() else None
    if not (adapter and Path(adapter["base_model_name_or_path"]).is_absolute()):
        again = shlex.join(["hf", "upload", name, str(folder), "."])
        _upload(folder, name, folder, f"To try again, run: {again}")
        return
    with tempfile.TemporaryDirectory() as temporary:
        copy = shutil.copytree(folder, Path(temporary, "adapter"))
        (copy / ADAPTER_CONFIG).write_text(json.dumps(adapter | {"base_model_name_or_path": None}, indent=2) + "\n")
        _upload(copy, name, folder, "To try again, export to a new folder.")


def _upload(folder: Path, name: str, export: Path, remedy: str) -> None:
    from huggingface_hub import HfApi

    try:
        # An earlier export's files must go, or a loader could take its weights for these.
        outdated = ["model*.safetensors*", "adapter_*", "config.json", "quantized_base.json"]
        commit = HfApi().upload_folder(repo_id=name, folder_path=folder, delete_patterns=outdated)
    except Exception as error:
        raise TreadleError(f"{export} was written, but not uploaded: {_cause(error)} {remedy}") from error
    log.info("Pushed to %s", commit.commit_url)


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
