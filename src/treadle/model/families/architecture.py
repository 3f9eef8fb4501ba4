"""The shape of one model, read from its config.json."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from treadle.errors import TreadleError
from treadle.model.families.table import FAMILIES, Family
from treadle.ops import Sizes
from treadle.runtime.hub import read_json

_NO_ARITHMETIC = re.compile(
    r"^_|^(is|transformers|unsloth)|version|token_id|dtype|auto_map|dropout|pdrop|cache|name|attn_implementation"
    r"|pretraining_tp|max_window_layers|checkpointing|max_length|^init|_loss|^do_sample|^temperature|^top_[kp]$"
)


class Unsupported(TreadleError):
    """The decoder lacks this architecture, or a feature of it. transformers may have it."""


@dataclass(frozen=True)
class LayerSpec:
    """One layer: a mixer of tokens and a feed-forward block, each named as in `treadle.model.layers.layer`."""

    mixer: Literal["attention"]
    feed_forward: Literal["mlp", "experts"]
    window: int | None


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: Family
    vocab: int
    """The ids that are tokens. The embedding may have more rows."""
    embedding_rows: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_width: int
    specs: tuple[LayerSpec, ...]
    norm_eps: float
    tied: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    rope_frequencies: tuple[float, ...]
    rope_scale: float
    attention_scale: float
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    qkv_limit: float | None = None
    experts: int = 0
    top_k: int = 0
    expert_width: int = 0
    normalise_gates: bool = True
    """Whether a token's gates are a softmax over its chosen experts, or over all of them."""
    unread: tuple[str, ...] = ()
    """Options in the config that mean nothing for this family."""

    @property
    def layers(self) -> int:
        return len(self.specs)

    @cached_property
    def windows(self) -> tuple[int | None, ...]:
        return tuple(spec.window for spec in self.specs)

    @cached_property
    def expert_layers(self) -> tuple[int, ...]:
        return tuple(index for index, spec in enumerate(self.specs) if spec.feed_forward == "experts")

    @property
    def sizes(self) -> Sizes:
        q_width, kv_width = self.heads * self.head_width, self.kv_heads * self.head_width
        dense = len(self.expert_layers) < self.layers
        return Sizes(
            width=self.width,
            mlp_width=self.mlp_width if dense else self.expert_width,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_width=self.head_width,
            vocab=self.vocab,
            padding=self.embedding_rows - self.vocab,
            qk_norms={"head": (self.head_width,), "all": (q_width, kv_width), None: ()}[self.family.qk_norm],
            experts=self.experts,
            expert_width=self.expert_width,
            windows=tuple(dict.fromkeys(self.windows)),
        )


def read_architecture(folder: Path, vocab: int) -> Architecture:
    from transformers import AutoConfig

    written = read_json(folder / "config.json")
    kind = written.get("model_type")
    if written.get("quantization_config"):
        raise TreadleError("The model is quantized. Use its unquantized checkpoint.")
    if kind not in FAMILIES:
        raise Unsupported(f"The model is of type {kind!r}. The decoder knows {', '.join(FAMILIES)}.")
    try:
        config: Any = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Config validation raises several unrelated types.
        raise TreadleError(f"{folder / 'config.json'} is not a valid config: {error}") from error
    if written.get("is_causal") is False:
        raise TreadleError("The model's config has is_causal = false. Only a causal model can be sampled from.")
    config, unread = _own_options(config)
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"The model has layers of type {min(other)!r}, which the decoder does not compute.")
    if config.hidden_act != "silu":
        raise Unsupported(f"The model's activation is {config.hidden_act!r}. The decoder knows silu.")

    family = FAMILIES[kind]
    head_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    frequencies, rope_scale = _rope(config, head_width)
    attention_bias = getattr(config, "attention_bias", False) and not family.qkv_bias
    scales: dict[str, Any] = {"attention_scale": head_width**-0.5}
    if family.multipliers:
        scales = {
            "attention_scale": config.attention_multiplier,
            "embedding_scale": config.embedding_multiplier,
            "residual_scale": config.residual_multiplier,
            "logit_scale": 1 / config.logits_scaling,
        }
    return Architecture(
        family=family,
        vocab=vocab,
        embedding_rows=config.vocab_size,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_width=head_width,
        specs=tuple(_layer_spec(config, family, index) for index in range(config.num_hidden_layers)),
        norm_eps=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        qkv_bias=family.qkv_bias or attention_bias,
        out_bias=attention_bias,
        mlp_bias=getattr(config, "mlp_bias", False),
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=rope_scale,
        qkv_limit=getattr(config, "clip_qkv", None),
        unread=unread,
        **scales,
        **(_experts(config) if family.weights.experts else {}),
    )


def _own_options(config: Any) -> tuple[Any, tuple[str, ...]]:
    """The config without the options of other families, which transformers keeps but does not act on."""
    known = {*type(config)().to_dict(), *config.attribute_map, "head_dim"}
    foreign = {key: value for key, value in config.to_dict().items() if key not in known}
    for key in foreign.keys() & vars(config).keys():
        delattr(config, key)
    return config, tuple(key for key, value in foreign.items() if value and not _NO_ARITHMETIC.search(key))


def _layer_spec(config: Any, family: Family, index: int) -> LayerSpec:
    kinds = getattr(config, "layer_types", None)
    slides = family.sliding and (not kinds or kinds[index] == "sliding_attention")
    dense = index in (getattr(config, "mlp_only_layers", None) or ())
    sparse = family.weights.experts and not dense and (index + 1) % getattr(config, "decoder_sparse_step", 1) == 0
    return LayerSpec("attention", "experts" if sparse else "mlp", config.sliding_window if slides else None)


def _experts(config: Any) -> dict[str, Any]:
    return {
        "experts": getattr(config, "num_local_experts", None) or config.num_experts,
        "top_k": config.num_experts_per_tok,
        "expert_width": getattr(config, "moe_intermediate_size", config.intermediate_size),
        "normalise_gates": getattr(config, "norm_topk_prob", True),
    }


def _rope(config: Any, head_width: int) -> tuple[torch.Tensor, float]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    kind = config.rope_parameters.get("rope_type")
    if config.rope_parameters.get("partial_rotary_factor", 1.0) != 1.0:
        raise Unsupported("The model rotates only part of each head, which the decoder does not do.")
    # Dynamic scaling sets in only past the context length, which no request may exceed.
    if kind in ("default", "dynamic"):
        exponents = torch.arange(0, head_width, 2, dtype=torch.float32) / head_width
        return 1.0 / config.rope_parameters["rope_theta"] ** exponents, 1.0
    if kind not in ("linear", "llama3", "yarn"):
        raise Unsupported(f"The model's RoPE scaling is {kind!r}. The decoder knows linear, dynamic, llama3 and yarn.")
    return ROPE_INIT_FUNCTIONS[kind](config)
