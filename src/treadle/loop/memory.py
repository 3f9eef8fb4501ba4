"""Estimates the memory that a run will take, from the model's config alone."""

from dataclasses import dataclass
from typing import Any

import torch

from treadle.chat import Chat
from treadle.device import choose_dtype
from treadle.engine.kv import DEFAULT_SHARE, GROWTH, LENDING_SHARE
from treadle.engine.pages import PAGE_TOKENS, pages_for
from treadle.errors import TreadleError
from treadle.hub import model_folder
from treadle.learner.activations import kept_by_layer, kept_by_model, kept_by_wrapped_layer
from treadle.learner.local import MOST_TOKENS
from treadle.loop.config import Config
from treadle.model.config import LoraConfig
from treadle.model.loading import empty_decoder, why_transformers
from treadle.model.lora import Adapter
from treadle.model.wrapped.linears import Linear, choose_linears, find_linears

FLOAT32, FLOAT16 = 4, 2
LOGIT_COPIES = 3
"""Drawing a token holds the logits, their softmax and one temporary."""

Bytes = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Shape:
    """A model, in counts of numbers."""

    parameters: int
    adapter: int
    layers: int
    width: int
    keys_and_values: int
    """What one token adds to the cache."""
    kept_by_layer: int
    """What one layer keeps of one token for the backward pass."""
    native: bool


def read_shape(chat: Chat, lora: LoraConfig) -> Shape:
    """The model is built on torch's meta device, where tensors have sizes and no memory."""
    if why_transformers(chat):
        return _wrapped_shape(chat, lora)
    decoder = empty_decoder(chat, torch.device("cpu"), torch.float32, plain=True)
    arch = decoder.arch
    return Shape(
        parameters=sum(weight.numel() for weight in decoder.parameters()),
        adapter=sum(factor.numel() for factor in Adapter.fresh(decoder, lora, 0).parameters()) if lora.rank else 0,
        layers=arch.layers,
        width=arch.width,
        keys_and_values=arch.layers * 2 * arch.kv_heads * arch.head_width,
        kept_by_layer=kept_by_layer(arch),
        native=True,
    )


def _wrapped_shape(chat: Chat, lora: LoraConfig) -> Shape:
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
    text, head = config.get_text_config(), model.get_output_embeddings()
    linears = {linear.name: linear for linear in find_linears(model.get_decoder(), "") if linear.module is not head}
    linears["lm_head"] = Linear("lm_head", head, frozenset({"lm_head"}))
    adapted = choose_linears(linears, lora) if lora.rank else ()
    heads = getattr(text, "num_attention_heads", 1)
    head_width = getattr(text, "head_dim", None) or text.hidden_size // heads
    return Shape(
        parameters=sum(weight.numel() for weight in model.parameters()),
        adapter=lora.rank * sum(sum(linears[name].weight.shape) for name in adapted),
        layers=text.num_hidden_layers,
        width=text.hidden_size,
        keys_and_values=text.num_hidden_layers * 2 * (getattr(text, "num_key_value_heads", None) or heads) * head_width,
        kept_by_layer=kept_by_wrapped_layer(text.hidden_size),
        native=False,
    )


@dataclass(frozen=True)
class Estimate:
    """Every answer is taken to reach its limit."""

    config: Config
    shape: Shape
    device: torch.device
    free: float
    """Infinite where it is not known. The default budgets are shares of it."""
    prompt: int
    answer: int
    vocab: int
    teacher: int = 0
    """The teacher's parameters."""

    def workers(self) -> dict[str, Bytes]:
        """What each kind of process needs. One that has a sampler and a learner shares the model between them."""
        config, cluster, weights = self.config, self.config.cluster, self.shape.parameters * self._size
        samples = not config.vllm.enabled
        teacher: Bytes = {"teacher's weights": self.teacher * self._size} if self.teacher else {}
        if cluster:
            ranks, replicas = cluster.learners, cluster.samplers
            learner = {"weights": weights / ranks if config.lora.rank else 0, **self._learner(ranks)}
            sampler = self._sampler(replicas, shares_model=False) if samples else {}
            kinds = {_each("learner", ranks): learner, _each("sampler", replicas): sampler}
            return {name: parts for name, parts in (kinds | {"This process": teacher}).items() if parts}
        sampler = self._sampler(1, shares_model=True) if samples else {}
        return {"This process": {"weights": weights, **self._learner(1), **sampler, **teacher}}

    def peak(self, parts: Bytes) -> float:
        """Unless they overlap, the cache is released before each training pass."""
        take_turns = (parts.get("activations", 0), parts.get("KV cache and logits", 0))
        return sum(parts.values()) - (0 if self.config.rollout.max_staleness else min(take_turns))

    @property
    def _size(self) -> int:
        return choose_dtype(self.config.dtype, self.device).itemsize

    def _learner(self, ranks: int) -> Bytes:
        config, shape, size = self.config, self.shape, self._size
        # A float32 master, its gradient and Adam's two moments. A float32 weight is its own master.
        every_weight = shape.parameters * (4 * FLOAT32 + (0 if size == FLOAT32 else size)) / ranks
        state = shape.adapter * 4 * FLOAT32 if config.lora.rank else every_weight
        token = size * kept_by_model(shape.layers, shape.width, shape.kept_by_layer, config.learner.recompute)
        left = self.free - shape.parameters * size / ranks - state
        budget = config.learner.token_budget or min(MOST_TOKENS[self.device.type], left / 2 / token)
        step = config.rollout.prompts * (self.prompt + config.group_size * self.answer) / ranks
        return {"trainable state": state, "activations": token * max(self.prompt + self.answer, min(budget, step))}

    def _sampler(self, replicas: int, shares_model: bool) -> Bytes:
        config, shape, engine, rollout = self.config, self.shape, self.config.engine, self.config.rollout
        size = self._size if engine.dtype == "auto" else choose_dtype(engine.dtype, self.device).itemsize
        own_copy = not shares_model or size != self._size
        copies = own_copy + (not config.lora.rank)  # Weights that train are never written over the loaded model.
        packed = FLOAT16 if self.device.type == "cpu" and shape.native else 0
        weights = shape.parameters * (copies * size + packed) + shape.adapter * size
        if config.algorithm.supervised:
            return {"sampler's weights": weights}
        groups = rollout.prompts * (rollout.max_staleness + 1) / replicas
        running = min(groups * config.group_size, engine.max_sequences)
        tokens = PAGE_TOKENS * (groups * pages_for(self.prompt) + running * (pages_for(self.answer) + 1))
        share = LENDING_SHARE if self.device.type == "cuda" and not rollout.max_staleness else DEFAULT_SHARE
        left = self.free - weights - shares_model * shape.parameters * self._size
        budget = engine.cache_mb * 2**20 if engine.cache_mb else max(0, left * share)
        cache = min(budget, GROWTH * tokens * shape.keys_and_values * size)
        return {
            "sampler's weights": weights,
            "KV cache and logits": cache + running * self.vocab * FLOAT32 * LOGIT_COPIES,
        }


def _each(worker: str, count: int) -> str:
    return f"Each of {count} {worker}s" if count > 1 else f"The {worker}"
