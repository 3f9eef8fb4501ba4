"""A float32 model whose weights lie in scratch files, so that the system can drop from memory what is not in use."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from treadle.chat import Chat
from treadle.model.files.checkpoint import ModelFiles
from treadle.model.files.weights import fill
from treadle.model.hf.loading import load_wrapped
from treadle.model.hf.pretrained import replacing_weights
from treadle.model.loading import decoder_to_fill, load_model, why_transformers
from treadle.model.protocol import LanguageModel


def on_disk(folder: Path, weight: Tensor) -> Tensor:
    """A copy of a weight in a scratch file, or for a weight on the meta device, room for it."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        mapped = torch.from_file(file.name, shared=True, size=weight.numel(), dtype=weight.dtype).view(weight.shape)
    return mapped if weight.is_meta else mapped.copy_(weight)


def load_on_disk(chat: Chat, quantize: str | None, folder: Path) -> LanguageModel:
    """Loads a model whose weights may be changed. With `quantize` they are rounded, widened and kept in memory."""
    host = torch.device("cpu")
    if why_transformers(chat):
        with replacing_weights(partial(on_disk, folder)):
            return load_wrapped(chat, host, torch.float32)
    if quantize:
        return load_model(chat, device="cpu", dtype="float32", plain=True, quantize=quantize).decoder.clone()
    decoder = decoder_to_fill(chat, host, torch.float32, plain=True)
    files = ModelFiles(chat.model)
    for weight in decoder.materialize(host, without=list(decoder.parameters())).parameters():
        torch.utils.swap_tensors(weight, torch.nn.Parameter(on_disk(folder, weight.detach()), requires_grad=False))
    views = files.laid_out(decoder.checkpoint_views(), decoder.arch) | decoder.constants()
    fill(views, files.tensors(decoder.arch, views), chat.model)
    return decoder
