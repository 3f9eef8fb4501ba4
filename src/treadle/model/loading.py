"""Loads a Hugging Face checkpoint into the decoder."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from treadle.chat import Chat
from treadle.device import choose_device, choose_dtype, explain_out_of_memory, on_device_thread
from treadle.hub import model_folder, weight_files
from treadle.model.architecture import read_architecture
from treadle.model.decoder import Decoder
from treadle.model.weights import checkpoint_views, fill, read_tensors
from treadle.ops import choose_ops


@dataclass(frozen=True, eq=False)
class Model:
    """A loaded model. Its weights never change, so samplers and learners can share it."""

    chat: Chat
    decoder: Decoder


@on_device_thread
def load_model(model: str | Chat, *, device: str = "auto", dtype: str = "auto", plain: bool = False) -> Model:
    """Loads a hub id or a folder: float32 on a CPU, bfloat16 on CUDA. `plain` turns every fast operator off."""
    chat = Chat(model) if isinstance(model, str) else model
    place = choose_device(device)
    decoder = empty_decoder(chat, place, choose_dtype(dtype, place), plain=plain)
    with explain_out_of_memory(f"loading {chat.model}", 'Choose a smaller model, or set dtype = "bfloat16".'):
        fill(checkpoint_views(decoder.materialize(place)), checkpoint_tensors(chat, decoder), chat.model)
    return Model(chat, decoder)


def empty_decoder(chat: Chat, device: torch.device, dtype: torch.dtype, *, plain: bool = False) -> Decoder:
    arch = read_architecture(model_folder(chat.model), chat.vocab_size)
    return Decoder(arch, choose_ops(device, dtype, plain=plain), dtype)


def checkpoint_tensors(chat: Chat, decoder: Decoder) -> Iterator[tuple[str, torch.Tensor]]:
    # Old checkpoints store RoPE's frequencies, and some store a tied head twice.
    redundant = ("rotary_emb.inv_freq", "lm_head.weight") if decoder.arch.tied else ("rotary_emb.inv_freq",)
    files = weight_files(model_folder(chat.model, weights=True))
    return ((name, tensor) for name, tensor in read_tensors(files) if not name.endswith(redundant))
