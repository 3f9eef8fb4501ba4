"""The families that the decoder runs. One that reuses existing layers is a row here.

Its config is read in `architecture.py`, which may need to learn a key that this family spells in its own way.
"""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class ExpertNames:
    """Where a checkpoint keeps a layer's experts."""

    block: str = "mlp"
    router: str = "gate"
    gate_up: tuple[str, ...] = ("experts.{}.gate_proj", "experts.{}.up_proj")
    down: tuple[str, ...] = ("experts.{}.down_proj",)
    """With `{}`, each expert has a tensor of its own. Without, they are stacked."""
    peft_block: str = "mlp"
    """The block's name once transformers has loaded it, which is what PEFT goes by."""


@dataclass(frozen=True)
class WeightMap:
    """The names of a family's weights in a Hugging Face checkpoint. Those after `layers` lie inside a layer."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layers: str = "model.layers"
    attention_norm: str = "input_layernorm"
    attention: str = "self_attn"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    experts: ExpertNames | None = None
    ignored: tuple[str, ...] = ("rotary_emb.inv_freq",)
    """The ends of names that hold no weights. Old checkpoints store RoPE's frequencies."""


@dataclass(frozen=True)
class Family:
    """What sets a family apart from Llama, beyond what its config says."""

    qkv_bias: bool = False
    """Whether queries, keys and values always have a bias and the output never. Otherwise `attention_bias` decides."""
    qk_norm: Literal["head", "all"] | None = None
    """Whether queries and keys are normalised, head by head or over all heads."""
    multipliers: bool = False
    """Whether the config scales embeddings, attention, residuals and logits."""
    sliding: bool = False
    """Whether the config's `sliding_window` is honoured."""
    weights: WeightMap = field(default_factory=WeightMap)


# By the `model_type` in config.json.
FAMILIES = {
    "llama": Family(),
    "mistral": Family(sliding=True),
    "qwen2": Family(qkv_bias=True, sliding=True),
    "qwen3": Family(qk_norm="head", sliding=True),
    "granite": Family(multipliers=True),
    "qwen3_moe": Family(qk_norm="head", sliding=True, weights=WeightMap(experts=ExpertNames())),
    "olmoe": Family(qk_norm="all", weights=WeightMap(experts=ExpertNames())),
    "mixtral": Family(
        sliding=True,
        weights=WeightMap(
            experts=ExpertNames("block_sparse_moe", "gate", ("experts.{}.w1", "experts.{}.w3"), ("experts.{}.w2",))
        ),
    ),
    "granitemoe": Family(
        multipliers=True,
        weights=WeightMap(
            experts=ExpertNames(
                "block_sparse_moe", "router.layer", ("input_linear",), ("output_linear",), "block_sparse_moe"
            )
        ),
    ),
}
