"""On a CPU, vLLM multiplies by a packed copy of a tied head, which new weights never refresh.

So a server that we launch there is given the model with a head of its own, and every update carries that head too.
"""

import json
import shutil
from pathlib import Path

from treadle.model.files.weights import read_tensors, write_tensors
from treadle.runtime.hub import SMALL_FILES, WEIGHT_INDEX, model_folder, read_json, weight_files

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def is_tied(model: str) -> bool:
    from transformers import AutoConfig

    folder = model_folder(model)
    config = read_json(folder / "config.json")
    if "tie_word_embeddings" in config or "auto_map" in config:
        return bool(config.get("tie_word_embeddings"))
    return bool(getattr(AutoConfig.from_pretrained(folder, trust_remote_code=False), "tie_word_embeddings", False))


def untied_copy(model: str, into: Path) -> Path | None:
    """None if the checkpoint names its embedding in another way."""
    source = model_folder(model, weights=True)
    tensors = dict(read_tensors(weight_files(source)))
    if EMBEDDING not in tensors:
        return None
    into.mkdir()
    for path in (path for pattern in SMALL_FILES for path in source.glob(pattern) if path.name != WEIGHT_INDEX):
        shutil.copyfile(path, into / path.name)
    (into / "config.json").write_text(json.dumps(read_json(source / "config.json") | {"tie_word_embeddings": False}))
    write_tensors({HEAD: tensors[EMBEDDING].clone()} | tensors, into / "model.safetensors")
    return into
