"""Loads a checkpoint with transformers."""

from typing import Any

import torch

from treadle.chat import Chat
from treadle.model.checkpoint import report_unused
from treadle.model.hf.decoder import HfModel
from treadle.model.hf.pretrained import from_pretrained
from treadle.model.hf.probing import probe
from treadle.model.hf.tower import Tower


def load_wrapped(chat: Chat, device: torch.device, dtype: torch.dtype) -> HfModel:
    decoder = wrap(chat, device, dtype)
    decoder.arch = probe(decoder)
    return decoder


def wrap(chat: Chat, device: torch.device, dtype: torch.dtype) -> HfModel:
    """Not yet tried, so it cannot be run."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    loader: Any = AutoModelForImageTextToText if chat.has_vision else AutoModelForCausalLM
    model, unexpected = from_pretrained(loader, chat, dtype)
    report_unused(chat.model, unexpected)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # The default kernel leaves the cap out.
    return HfModel(model.to(device), chat.vocab_size, Tower(chat) if chat.has_vision else None)
