"""Gives a transformers model Treadle's attention over a prefix tree, which needs no mask in memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from treadle.ops import Attend, Ops, Sizes, Tree, choose_ops

IMPLEMENTATION = "treadle_tree"
"""transformers makes no mask for an implementation that has registered no way to make one."""

# What a layer may ask of its attention besides, and which this one does not do.
_UNSUPPORTED = ("dropout", "position_bias", "s_aux", "sliding_window", "softcap")

Chosen = dict[tuple[object, ...], Ops]
"""A model's operators, by the shape and the dtype of its heads."""


class PassAttention:
    """The attention of one pass. Layers with heads of one shape share a plan."""

    def __init__(self, tree: Tree, chosen: Chosen) -> None:
        self._tree = tree
        self._chosen = chosen
        self._plans: dict[tuple[object, ...], Attend] = {}

    def __call__(self, q_THK: Tensor, k_TGK: Tensor, v_TGK: Tensor, scale: float) -> Tensor:
        _, heads, width = q_THK.shape
        kv_heads = k_TGK.shape[1]
        kind = heads, kv_heads, width, q_THK.dtype
        if kind not in self._chosen:
            sizes = Sizes(width=0, mlp_width=0, vocab=0, heads=heads, kv_heads=kv_heads, head_width=width)
            self._chosen[kind] = choose_ops(q_THK.device, q_THK.dtype, sizes, only="tree_attention")
        if (kind, scale) not in self._plans:
            self._plans[kind, scale] = self._chosen[kind].tree_attention(self._tree, None, scale, q_THK.device)
        return self._plans[kind, scale](q_THK, k_TGK, v_TGK)


@contextmanager
def attending_by_tree(model: Any) -> Iterator[None]:
    """Within it, the language model's layers call the `PassAttention` that it is given as `tree_attention`."""
    from transformers import AttentionInterface

    AttentionInterface.register(IMPLEMENTATION, _attend)
    config = model.config.get_text_config()
    usual = config._attn_implementation
    config._attn_implementation = IMPLEMENTATION
    try:
        yield
    finally:
        config._attn_implementation = usual


def _attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree_attention: PassAttention,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Tree attention as transformers calls it, on [1, heads, tokens, width].

    It raises for a model that needs more, which then keeps its mask.
    """
    asked = [name for name in _UNSUPPORTED if isinstance(options.get(name), Tensor) or options.get(name)]
    if asked or attention_mask is not None or value.shape != key.shape:
        raise NotImplementedError(f"{type(layer).__name__} is more than plain causal attention.")
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    return tree_attention(q, k, v, scale)[None].contiguous(), None
