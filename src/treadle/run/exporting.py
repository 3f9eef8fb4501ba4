"""Writes a run's policy in the formats that other tools load."""

import json
import logging
import shlex
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from treadle.chat import Chat
from treadle.errors import TreadleError, suggest
from treadle.learner.policy import read_weights
from treadle.model.checkpoint import ModelFiles
from treadle.model.families.reading import read_architecture
from treadle.model.hf.loading import wrap
from treadle.model.hf.pretrained import replacing_weights, without_progress_bars
from treadle.model.loading import why_transformers
from treadle.model.lora import Adapter
from treadle.model.merging import merged
from treadle.model.peft_files import note_quantized_base, write_peft
from treadle.model.rounding import Rounding
from treadle.model.weights import FILE_BYTES, fill, share_like_folder, write_model
from treadle.run.folder import RunFolder, StepChoice, refuse_runs_files
from treadle.run.generation_settings import write_generation_settings
from treadle.run.model_card import write_card
from treadle.run.pushing import open_repository, upload
from treadle.runtime.device import dtype_name
from treadle.runtime.files import new_folder
from treadle.runtime.hub import model_folder, read_json
from treadle.runtime.restoring import leaving_no_trace
from treadle.types import Weights

log = logging.getLogger(__name__)

NOTABLE_ROUNDING = 0.25
DTYPES = ("float32", "bfloat16", "float16")


@leaving_no_trace()
def export(
    run: str | Path,
    to: str | Path,
    *,
    merge: bool = False,
    step: StepChoice = None,
    dtype: str | None = None,
    push: str | None = None,
    public: bool = False,
) -> Path:
    """Writes a PEFT adapter; or a whole model, with `merge` or if every weight was trained. Either has a model card.

    Without `dtype`, an adapter is float32 and a whole model has its base's type. `push` is a repository on the Hugging
    Face hub to upload it to. One that is new is private, unless `public` is set.
    """
    folder, to = RunFolder(run), Path(to).expanduser().absolute()
    config = folder.config()
    refuse_runs_files(to, "--to")
    if to.exists() and (to.is_file() or any(to.iterdir())):
        raise TreadleError(f"{to} already exists. Choose a new folder for --to.")
    if dtype not in (None, *DTYPES):
        raise TreadleError(f"dtype is {dtype!r}. {suggest(dtype or '', DTYPES)}")
    if public and not push:
        raise TreadleError("--public is about the repository that --push names.")
    weights = read_weights(folder.weights(step), version=0)
    chat = Chat(config.model, config.chat, config.remote_code)
    is_adapter = weights.lora_alpha is not None and not merge
    kind = getattr(torch, dtype or ("float32" if is_adapter else _base_dtype(chat)))
    repository = push and open_repository(push, public=public)
    rounded = 0.0
    with new_folder(to) as draft:
        if is_adapter:
            write_peft(
                replace(weights, tensors={name: each.to(kind) for name, each in weights.tensors.items()}),
                config.model,
                draft,
            )
            if config.quantize:
                note_quantized_base(config.model, config.quantize, draft)
        elif why_transformers(chat):
            rounded = _write_wrapped(weights, chat, kind, draft)
        else:
            rounded = _write_model(weights, chat, config.quantize, kind, draft)
        chat.save(draft)
        write_generation_settings(config, chat, draft)
        write_card(folder, folder.choose_checkpoint(step), draft, is_adapter=is_adapter)
    if rounded > NOTABLE_ROUNDING:
        log.warning(
            "Rounding to %s moves the weights %.0f%% as far as training did. To keep the whole update, export with "
            "--dtype float32. To see whether it matters, run: %s",
            *(dtype_name(kind), 100 * rounded, shlex.join(["treadle", "eval", str(to), "--like", str(folder.path)])),
        )
    if repository:
        upload(to, repository)
    return to


def _base_dtype(chat: Chat) -> str:
    shape = read_json(model_folder(chat.model) / "config.json")
    named = (part.get(key) for part in (shape, shape.get("text_config") or {}) for key in ("dtype", "torch_dtype"))
    return next((name for name in named if name in DTYPES), "float32")


def _write_wrapped(weights: Weights, chat: Chat, dtype: torch.dtype, to: Path) -> float:
    """transformers writes it, since only it knows the checkpoint's own names. A vision tower goes along."""

    def on_disk(weight: Tensor) -> Tensor:
        """The system can then drop from memory whatever is not in use."""
        with tempfile.NamedTemporaryFile(dir=to) as file:
            mapped = torch.from_file(file.name, shared=True, size=weight.numel(), dtype=weight.dtype)
        return mapped.view(weight.shape).copy_(weight)

    with replacing_weights(on_disk):
        decoder = wrap(chat, torch.device("cpu"), torch.float32)
    if weights.lora_alpha is None:
        fill(decoder.checkpoint_views(), weights.tensors.items(), "The checkpoint")
    else:
        adapter = Adapter.from_peft(decoder, weights.tensors, weights.lora_alpha, decoder.dtype)
        adapter.merge_into(decoder)
    if decoder.head.weight is not decoder.model.get_input_embeddings().weight:
        config = decoder.model.config
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    decoder.model.generation_config = type(decoder.model.generation_config)()  # An invalid one would stop the save.
    rounding = Rounding(ModelFiles(chat.model), dtype)
    for name, weight in decoder.model.named_parameters() if dtype != torch.float32 else ():
        weight.data = on_disk(rounding.apply(name, weight.data))
    with without_progress_bars():
        decoder.model.save_pretrained(to, max_shard_size=FILE_BYTES)
    for file in to.glob("*.safetensors"):
        share_like_folder(file)
    return rounding.share


def _write_model(weights: Weights, chat: Chat, quantize: str | None, dtype: torch.dtype, to: Path) -> float:
    base = model_folder(chat.model)
    shape, arch = read_json(base / "config.json"), read_architecture(base, chat.vocab_size)
    tensors = iter(weights.tensors.items()) if weights.lora_alpha is None else merged(weights, chat, quantize)
    rounding = Rounding(files := ModelFiles(chat.model), dtype)
    tensors = files.rewritten(tensors, arch) if arch.names.as_loaded else tensors
    names = write_model(((name, rounding.apply(name, tensor)) for name, tensor in tensors), to)
    for part in filter(None, [shape, shape.get("text_config")]):
        for outdated in ("torch_dtype", "transformers_weights", "quantization_config"):
            part.pop(outdated, None)
        part["dtype"] = dtype_name(dtype)
        if any(name.endswith("lm_head.weight") for name in names):
            part["tie_word_embeddings"] = False  # The head is not the embedding, or is no longer.
    (to / "config.json").write_text(json.dumps(shape, indent=2) + "\n")
    return rounding.share
