"""A model's sizes, read from its config alone."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from treadle.chat import Chat
from treadle.errors import TreadleError
from treadle.model.config import LoraConfig
from treadle.model.decoder import Decoder
from treadle.model.families.architecture import Architecture
from treadle.model.families.options import load_config
from treadle.model.hf.decoder import Traits
from treadle.model.hf.linears import Linear, find_linears
from treadle.model.hf.pretrained import tower_class
from treadle.model.layers.experts import ExpertStack
from treadle.model.layers.parts import KvState, RecurrentState
from treadle.model.loading import empty_decoder, why_transformers
from treadle.model.lora import Adapter
from treadle.model.quant.schemes import BITS
from treadle.model.targets import choose_targets
from treadle.ops.codes import GROUP, WIDENED
from treadle.runtime.hub import model_folder


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """A model's sizes, in counts of numbers."""

    parameters: int
    adapter: int
    keys_and_values: int
    """What one token adds to the cache."""
    arch: Architecture | Traits
    state: int = 0
    """What one sequence's recurrent layers keep, in float32."""
    quantized: int = 0
    """How many of the parameters stay quantised."""
    quantized_bytes: float = 0
    in_experts: int = 0
    """How many of the parameters are routed experts'."""
    tower: int = 0
    """The parameters that the decoder loads besides when an image comes."""

    def loaded(self, itemsize: int) -> float:
        """The bytes of the weights, with room to widen some that are quantised."""
        widened = min(self.quantized, WIDENED)
        return (self.parameters - self.quantized + widened) * itemsize + self.quantized_bytes

    @property
    def native(self) -> bool:
        return isinstance(self.arch, Architecture)


def read_shape(chat: Chat, lora: LoraConfig, quantize: str | None = None) -> ModelShape:
    """Reads a model's sizes by building it on torch's meta device, where tensors have shapes and no memory."""
    if why_transformers(chat):
        return _wrapped_shape(chat, lora)
    decoder = empty_decoder(chat, torch.device("meta"), torch.float32, plain=True)
    arch = decoder.arch
    coded = list(_quantized(decoder, BITS.get(quantize or "")))
    return ModelShape(
        parameters=sum(weight.numel() for weight in decoder.parameters()),
        adapter=sum(factor.numel() for factor in Adapter.fresh(decoder, lora, 0).parameters()) if lora.rank else 0,
        keys_and_values=sum(2 * state.heads * state.width for state in decoder.states if isinstance(state, KvState)),
        state=sum(math.prod(shape) for s in decoder.states if isinstance(s, RecurrentState) for shape in s.shapes),
        tower=_tower_parameters(chat) if arch.has_tower else 0,
        in_experts=sum(each.weight.numel() for each in decoder.modules() if isinstance(each, ExpertStack)),
        arch=arch,
        quantized=sum(count for count, _ in coded),
        quantized_bytes=sum(count * each for count, each in coded),
    )


def _quantized(decoder: Decoder, bits: int | None) -> Iterator[tuple[int, float]]:
    """Each quantised matrix's parameters, and the bytes of each. Published files are taken to cover every layer."""
    scheme = decoder.arch.scheme
    for weight in decoder.quantizable():
        in_layer = weight is not decoder.embedding and weight is not decoder.head.weight
        if scheme and in_layer and (scheme.method != "mxfp4" or weight.ndim == 3):
            yield weight.numel(), scheme.bits / 8 + (2 if scheme.method == "mxfp4" else 5) / scheme.group
        elif bits:
            yield weight.numel(), bits / 8 + 3 / math.gcd(weight.shape[-1], GROUP)


@functools.lru_cache(4)
def _tower_parameters(chat: Chat) -> int:
    with torch.device("meta"):
        return sum(weight.numel() for weight in tower_class(chat)(load_config(model_folder(chat.model))).parameters())


def _wrapped_shape(chat: Chat, lora: LoraConfig) -> ModelShape:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    loader: Any = AutoModelForImageTextToText if chat.has_vision else AutoModelForCausalLM
    try:
        folder = model_folder(chat.model, code=chat.remote_code)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=chat.remote_code)
        with torch.device("meta"):
            model = loader.from_config(config, trust_remote_code=chat.remote_code)
    except Exception as error:  # Each architecture fails in its own way.
        cause = str(error).strip().partition("\n")[0]
        raise TreadleError(f"transformers cannot build {chat.model} from its config: {cause}") from error
    text = config.get_text_config()
    head = model.get_output_embeddings()
    linears = {linear.name: linear for linear in find_linears(model.get_decoder(), "") if linear.module is not head}
    linears["lm_head"] = Linear("lm_head", head, frozenset({"lm_head"}))
    adapted = choose_targets({name: linear.roles for name, linear in linears.items()}, lora) if lora.rank else ()
    heads = getattr(text, "num_attention_heads", 1)
    head_width = getattr(text, "head_dim", None) or text.hidden_size // heads
    return ModelShape(
        parameters=sum(weight.numel() for weight in model.parameters()),
        adapter=lora.rank * sum(sum(linears[name].weight.shape) for name in adapted),
        keys_and_values=text.num_hidden_layers * 2 * (getattr(text, "num_key_value_heads", None) or heads) * head_width,
        arch=Traits(vocab=chat.vocab_size, layers=text.num_hidden_layers, width=text.hidden_size),
    )
