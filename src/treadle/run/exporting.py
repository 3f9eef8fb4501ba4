"""Writes a run's policy in the formats that other tools load."""

import json
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from treadle.chat import Chat
from treadle.errors import TreadleError
from treadle.learner.policy import read_weights
from treadle.model.checkpoint import ModelFiles
from treadle.model.families.reading import read_architecture
from treadle.model.hf.loading import wrap
from treadle.model.hf.pretrained import replacing_weights, without_progress_bars
from treadle.model.loading import why_transformers
from treadle.model.lora import Adapter
from treadle.model.merging import merged
from treadle.model.peft_files import note_quantized_base, write_peft
from treadle.model.weights import FILE_BYTES, fill, write_model
from treadle.run.folder import RunFolder, StepChoice
from treadle.run.generation_settings import write_generation_settings
from treadle.runtime.files import new_folder
from treadle.runtime.hub import model_folder, read_json
from treadle.types import Weights


def export(run: str | Path, to: str | Path, *, merge: bool = False, step: StepChoice = None) -> Path:
    """Writes a PEFT adapter; or a whole model, with `merge` or if every weight was trained.

    A whole model is float32, because 16 bits would round much of a small update away.
    """
    folder, to = RunFolder(run), Path(to).expanduser().absolute()
    config = folder.config()
    if to.exists() and (to.is_file() or any(to.iterdir())):
        raise TreadleError(f"{to} already exists. Choose a new folder for --to.")
    weights = read_weights(folder.weights(step), version=0)
    chat = Chat(config.model, config.chat, config.remote_code)
    with new_folder(to) as draft:
        if weights.lora_alpha is not None and not merge:
            write_peft(weights, config.model, draft)
            if config.quantize:
                note_quantized_base(config.model, config.quantize, draft)
        elif why_transformers(chat):
            _write_wrapped(weights, chat, draft)
        else:
            _write_model(weights, chat, config.quantize, draft)
        chat.save(draft)
        write_generation_settings(config, chat, draft)
    return to


def _write_wrapped(weights: Weights, chat: Chat, to: Path) -> None:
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
    with without_progress_bars():
        decoder.model.save_pretrained(to, max_shard_size=FILE_BYTES)


def _write_model(weights: Weights, chat: Chat, quantize: str | None, to: Path) -> None:
    base = model_folder(chat.model)
    shape, arch = read_json(base / "config.json"), read_architecture(base, chat.vocab_size)
    tensors = iter(weights.tensors.items()) if weights.lora_alpha is None else merged(weights, chat, quantize)
    names = write_model(ModelFiles(chat.model).rewritten(tensors, arch) if arch.names.as_loaded else tensors, to)
    for part in filter(None, [shape, shape.get("text_config")]):
        for outdated in ("torch_dtype", "transformers_weights", "quantization_config"):
            part.pop(outdated, None)
        part["dtype"] = "float32"
        if any(name.endswith("lm_head.weight") for name in names):
            part["tie_word_embeddings"] = False  # The head is not the embedding, or is no longer.
    (to / "config.json").write_text(json.dumps(shape, indent=2) + "\n")
