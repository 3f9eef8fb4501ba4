"""Loads a checkpoint with transformers."""

from typing import Any

import torch

from treadle.chat import Chat
from treadle.errors import TreadleError
from treadle.model.files.checkpoint import ModelFiles
from treadle.model.files.unread import leave_unread
from treadle.model.hf.decoder import HfModel
from treadle.model.hf.pretrained import from_pretrained
from treadle.model.hf.probing import probe
from treadle.model.hf.tower import Tower


def load_wrapped(chat: Chat, device: torch.device, dtype: torch.dtype) -> HfModel:
    decoder = wrap(chat, device, dtype)
    decoder.arch = probe(decoder)
    return decoder


def wrap(chat: Chat, device: torch.device, dtype: torch.dtype) -> HfModel:
    """Loads a model with transformers. It cannot be run until `probe` has found its traits."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    if coded := ModelFiles(chat.model).coded:  # transformers would take the codes for the weights.
        raise TreadleError(
            f"{chat.model} holds {coded[0]} quantized, in a way that its config.json does not declare, as ModelOpt "
            "does with hf_quant_config.json. Use its unquantized checkpoint."
        )
    loader: Any = AutoModelForImageTextToText if chat.has_vision else AutoModelForCausalLM
    model, unexpected = from_pretrained(loader, chat, dtype)
    leave_unread(chat.model, unexpected)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # The default kernel leaves the cap out.
    return HfModel(model.to(device), chat.vocab_size, Tower(chat) if chat.has_vision else None)
