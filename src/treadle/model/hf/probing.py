"""Tries a model on a few tokens, to learn what its head does and which short cuts leave its results unchanged."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from treadle.errors import TreadleError
from treadle.model.hf.decoder import Grid, HfModel, Memory, Traits
from treadle.ops import Tree
from treadle.runtime.device import is_card

log = logging.getLogger(__name__)

LENGTH = 8
# With any of these in its config, what a token sees depends on more than the mask, but only in long sequences.
_LOCAL_ATTENTION = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size", "index_topk")


@torch.no_grad()
def probe(decoder: HfModel) -> Traits:
    """Finds a model's traits by running it on two short rows."""
    ids = torch.randint(decoder.arch.vocab // 2, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    ids[1, : LENGTH // 2] = ids[0, : LENGTH // 2]
    ids = ids.to(decoder.device)
    plain = decoder(Grid(tokens=ids)).float()
    tolerance = 1e-3 if decoder.dtype == torch.float32 else 5e-2

    def agrees(attempt: Callable[[], Tensor], expected: Tensor) -> bool:
        try:
            return bool((attempt().float() - expected).norm() <= tolerance * expected.norm())
        except Exception as error:  # A model that cannot take a short cut may fail in any way. It goes the long way.
            log.debug("%s cannot take a short cut: %r", type(decoder.model).__name__, error)
            return False

    if not agrees(lambda: plain[0, : LENGTH // 2], plain[1, : LENGTH // 2]):
        raise TreadleError(f"{type(decoder.model).__name__} is not a causal language model: its tokens see ahead.")
    memory = Memory()
    stepwise = partial(_stepwise, decoder, ids)
    caches = agrees(lambda: stepwise([LENGTH - 1, 1], 0, memory), plain[:, -1])
    pads = caches and agrees(lambda: stepwise([2 * LENGTH - 1, 1], LENGTH, Memory()), plain[:, -1])
    padding = LENGTH if pads else 0
    chunks = caches and agrees(lambda: stepwise([3, padding + LENGTH - 6, 3], padding, Memory()), plain[:, -1])
    branch = plain[1, LENGTH // 2 :]
    on_card = is_card(decoder.device)
    trees = _attends_by_mask(decoder) and agrees(lambda: _as_tree(decoder, ids, masked=True), branch)
    unmasked = trees and on_card and agrees(lambda: _as_tree(decoder, ids, masked=False), branch)
    stored = [
        getattr(layer, part, None) for layer in getattr(memory.cache, "layers", ()) for part in ("keys", "values")
    ]
    size = sum(tensor.nbytes for tensor in stored if isinstance(tensor, Tensor)) // ids.numel()
    scale, cap = _head(decoder, ids)
    found = {"caches": caches, "pads": pads, "chunks": chunks, "trees": trees, "tree_attention": unmasked}
    return replace(decoder.arch, head_scale=scale, head_cap=cap, cache_bytes=size, **found)


def _stepwise(decoder: HfModel, ids: Tensor, widths: list[int], padding: int, memory: Memory) -> Tensor:
    """The last hidden states, as the sampler gets them: in pieces, with the cache's rows rearranged on the way."""
    mask = torch.nn.functional.pad(torch.ones_like(ids), (padding, 0))
    ids = torch.nn.functional.pad(ids, (padding, 0)).flip(0)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    for end, width in zip(np.cumsum(widths), widths, strict=True):
        if end == ids.shape[1]:
            memory.cache.reorder_cache(torch.tensor([1, 0], device=ids.device))
            ids = ids.flip(0)
        new = slice(end - width, end)
        seen = mask[:, :end] if padding else None
        hidden = decoder(Grid(tokens=ids[:, new], positions=positions[:, new], mask=seen, memory=memory))
    return hidden[:, -1]


def _attends_by_mask(decoder: HfModel) -> bool:
    config = decoder.model.config.get_text_config()
    return (
        decoder.model.is_backend_compatible()
        and config._attn_implementation == "sdpa"
        and set(getattr(config, "layer_types", None) or ()) <= {"full_attention"}
        and not any(getattr(config, key, None) for key in _LOCAL_ATTENTION)
    )


def _as_tree(decoder: HfModel, ids: Tensor, *, masked: bool) -> Tensor:
    half = LENGTH // 2
    tree = Tree(np.r_[:LENGTH, half:LENGTH], np.repeat([LENGTH + half, LENGTH, LENGTH + half], half))
    flat = Grid(tokens=torch.cat([ids[0], ids[1, half:]]))
    return decoder(decoder.as_tree(flat, tree, masked=masked))[0, LENGTH:]


def _head(decoder: HfModel, ids: Tensor) -> tuple[float, float | None]:
    """The scale and soft cap that the model applies after its head. Configs have many names for these."""
    ramp = torch.linspace(-50, 50, len(decoder.head.weight), device=ids.device)
    ramp[:2] = torch.tensor([2.0**-10, 2.0**30])
    with decoder.head.module.register_forward_hook(lambda *_: ramp.clone()[None, None]):
        final = decoder.model(input_ids=ids[:1, :2], use_cache=False).logits[0, 0, : decoder.arch.vocab].float()
    scale = float(final[0] / ramp[0])
    top = float(final[1])
    cap = top if top < scale * float(ramp[1]) / 2 else None
    expected = ramp[: len(final)] * scale
    if not torch.allclose(final, expected if cap is None else (expected / cap).tanh() * cap, rtol=1e-4, atol=1e-4):
        raise TreadleError(f"{type(decoder.model).__name__} does more to its logits than to scale and cap them.")
    return scale, cap
