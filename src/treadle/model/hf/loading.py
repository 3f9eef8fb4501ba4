"""Loads a checkpoint with transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from treadle.chat import Chat
from treadle.errors import TreadleError
from treadle.model.checkpoint import report_unused
from treadle.model.hf.decoder import HfModel
from treadle.model.hf.probing import probe
from treadle.model.hf.tower import Tower
from treadle.runtime.hub import model_folder


@contextmanager
def without_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    were_shown = logging.is_progress_bar_enabled()
    if were_shown:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_shown:
            logging.enable_progress_bar()


def load_wrapped(chat: Chat, device: torch.device, dtype: torch.dtype) -> HfModel:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    folder = model_folder(chat.model, weights=True, code=chat.remote_code)
    loader: Any = AutoModelForImageTextToText if chat.has_vision else AutoModelForCausalLM
    try:
        with without_progress_bars():
            model, report = loader.from_pretrained(
                folder, dtype=dtype, use_safetensors=True, trust_remote_code=chat.remote_code, output_loading_info=True
            )
    except MemoryError:
        raise
    except Exception as error:  # Each architecture fails in its own way.
        cause = str(error).strip().partition("\n")[0]
        raise TreadleError(f"transformers cannot load {chat.model} as a causal language model: {cause}") from error
    if missing := report["missing_keys"]:  # transformers would fill them with random numbers.
        raise TreadleError(f"{chat.model} lacks {len(missing)} of the model's tensors, such as {min(missing)}.")
    report_unused(chat.model, report["unexpected_keys"])
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # The default kernel leaves the cap out.
    decoder = HfModel(model.to(device), chat.vocab_size, Tower(chat) if chat.has_vision else None)
    decoder.arch = probe(decoder)
    return decoder
