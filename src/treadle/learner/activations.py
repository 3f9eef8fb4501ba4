"""How many numbers of one token a training pass keeps for its backward pass."""

from treadle.model.architecture import Architecture


def kept_by_layer(arch: Architecture) -> int:
    mlp = max(arch.mlp_width, arch.top_k * (arch.expert_width + arch.width))
    return 4 * arch.width + 2 * (arch.heads + arch.kv_heads) * arch.head_width + 4 * mlp


def kept_by_wrapped_layer(width: int) -> int:
    return 40 * width  # A guess: transformers keeps about twice what the decoder does.


def kept_by_model(layers: int, width: int, by_layer: int, recompute: bool) -> int:
    return layers * width + 2 * by_layer if recompute else (layers + 1) * by_layer
