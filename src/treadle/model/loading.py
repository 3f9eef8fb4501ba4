"""Loads a Hugging Face checkpoint into the decoder."""

from dataclasses import dataclass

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
    precision = choose_dtype(dtype, place)
    arch = read_architecture(model_folder(chat.model), chat.vocab_size)
    files = weight_files(model_folder(chat.model, weights=True))
    with explain_out_of_memory(f"loading {chat.model}", 'Choose a smaller model, or set dtype = "bfloat16".'):
        decoder = Decoder(arch, choose_ops(place, precision, plain=plain), place, precision)
        # Old checkpoints store RoPE's frequencies, and some store a tied head twice.
        redundant = ("rotary_emb.inv_freq", "lm_head.weight") if arch.tied else ("rotary_emb.inv_freq",)
        tensors = ((name, tensor) for name, tensor in read_tensors(files) if not name.endswith(redundant))
        fill(checkpoint_views(decoder), tensors, chat.model)
    return Model(chat, decoder)
