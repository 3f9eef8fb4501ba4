"""Tries fast operators against the plain ones on a few tokens, at a model's own sizes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from treadle.ops.drawing import GREEDY, SAMPLE
from treadle.ops.layouts import Decoding, LowRank, Span, Tree
from treadle.ops.reference import Ops

TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
TOKENS, FORK, SLOTS, PAGE = 21, 9, 160, 16

Case = tuple[str, Callable[..., Tensor], list[tuple[int, ...]], bool]
"""A name, a function of the operators and some inputs, the inputs' shapes, and whether it has a gradient."""


@dataclass(frozen=True, kw_only=True)
class Sizes:
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_width: int
    vocab: int
    experts: int = 0
    window: int | None = None


def disagreement(fast: Ops, sizes: Sizes, device: torch.device, dtype: torch.dtype) -> str | None:
    """The first operator that is wrong, and by how much. The plain one works in float32."""
    generator = torch.Generator().manual_seed(0)

    def random(shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    for name, call, shapes, trains in _cases(sizes, device):
        inputs, results, upstream = [random(shape) for shape in shapes], [], None
        for ops, precision in ((fast, dtype), (Ops(), torch.float32)):
            leaves = [x.to(precision, copy=True).requires_grad_(trains) for x in inputs]
            with torch.set_grad_enabled(trains):
                out = call(ops, *leaves)
            upstream = random(out.shape) if upstream is None else upstream
            results.append([out, *(torch.autograd.grad(out, leaves, upstream.to(out.dtype)) if trains else ())])
        for index, (got, wanted) in enumerate(zip(*results, strict=True)):
            error = float(torch.dist(got.detach().float(), wanted.detach()) / wanted.detach().norm())
            if not error < TOLERANCE[dtype]:
                return f"{'the gradient of ' if index else ''}{name} is off by {error:.1%}"
    return None


def _cases(sizes: Sizes, device: torch.device) -> Iterator[Case]:
    width, window, scale = sizes.head_width, sizes.window, sizes.head_width**-0.5
    q, kv, cache = (TOKENS, sizes.heads, width), (TOKENS, sizes.kv_heads, width), (2, SLOTS, sizes.kv_heads, width)
    angles = torch.arange(TOKENS * width // 2, device=device).view(TOKENS, 1, -1).float()
    slots, steps = np.random.RandomState(0).permutation(SLOTS), torch.arange(TOKENS, device=device)

    def rotation(like: Tensor) -> tuple[Tensor, Tensor]:
        return angles.cos().repeat(1, 1, 2).to(like.dtype), torch.cat([-angles.sin(), angles.sin()], -1).to(like.dtype)

    def write(ops: Ops, q: Tensor, k: Tensor, v: Tensor, cache: Tensor) -> Tensor:
        out = ops.rope_into_cache(q, k, v, rotation(q), cache, torch.from_numpy(slots[:TOKENS]).to(device))
        return torch.cat([out.flatten(), cache.flatten()])

    def paged(*spans: Span) -> Callable[..., Tensor]:
        rows = sum(span.length for span in spans)
        return lambda ops, q, cache: ops.paged_attention(spans, window, scale, device)(q[:rows], *cache)

    def burst(ops: Ops, q: Tensor, k: Tensor, v: Tensor, cache: Tensor) -> Tensor:
        """One sequence and one idle row, as a graph has them: the kernels find the cache by its distance alone."""
        pages, at = np.random.RandomState(0).permutation(SLOTS // PAGE), SLOTS - 3
        if ops.graphs:
            anchor, (cos, sin) = q.new_empty(1), rotation(q)
            state = Decoding(
                pages=torch.from_numpy(pages).to(device, torch.int32).repeat(2, 1),
                page_tokens=PAGE,
                positions=torch.tensor([5, at], device=device),
                active=steps[:2] > 0,
                anchor=anchor,
                shifts=torch.tensor([[(x.data_ptr() - anchor.data_ptr()) // x.itemsize for x in cache]], device=device),
            )
            out = ops.decoding_attention(state, [window], scale)(0, q[:2], k[:2], v[:2], (cos[:2], sin[:2]))[1:]
        else:
            own = (pages[:, None] * PAGE + np.arange(PAGE)).ravel()[: at + 1]
            q, k, v, cos, sin = (x[1:2] for x in (q, k, v, *rotation(q)))
            q = ops.rope_into_cache(q, k, v, (cos, sin), cache, torch.from_numpy(own[at:]).to(device))
            out = ops.paged_attention([Span(0, 1, own)], window, scale, device)(q, *cache)
        return torch.cat([out.flatten(), cache.flatten() / SLOTS])  # Scaled, so that the cache hides no fault in `out`.

    def adapted(ops: Ops, x: Tensor, weight: Tensor, bias: Tensor, a: Tensor, first: Tensor, last: Tensor) -> Tensor:
        return ops.linear(
            x, weight, bias, [(slice(None), LowRank(a, (first, last), (slice(0, 16), slice(32, 48)), 0.5))]
        )

    def draw(ops: Ops, logits: Tensor) -> Tensor:
        randomness = torch.from_numpy(np.random.RandomState(0).rand(3, 2)).to(device)
        how = torch.tensor([SAMPLE, GREEDY, SAMPLE], device=device)
        return torch.stack(ops.draw(logits, 1 + steps[:3].float(), how, randomness)).float()[1]

    def score(ops: Ops, logits: Tensor) -> Tensor:
        return torch.stack(ops.score(logits, steps[:3] * (sizes.vocab - 1) // 2, 1 + steps[:3].float()))

    branch = (TOKENS - FORK) // 2
    positions = np.array([*range(FORK + branch), *range(FORK, FORK + branch)])
    tree = Tree(positions, np.repeat([TOKENS, FORK + branch, TOKENS], [FORK, branch, branch]))
    lora = [(TOKENS, 64), (48, 64), (48,), (32, 64), (16, 16), (16, 16)]

    yield "the norm", lambda ops, x, w: ops.rms_norm(x, w, 1e-5), [(TOKENS, sizes.width), (sizes.width,)], True
    yield "the activation", lambda ops, x: ops.swiglu(x), [(3, 2 * sizes.mlp_width)], True
    yield "RoPE", lambda ops, x: ops.rope(x, *rotation(x)), [q], True
    yield "the cache write", write, [q, kv, kv, cache], False
    yield "decoding", paged(Span(0, 1, slots[:150]), Span(1, 1, slots[150:])), [q, cache], False
    yield "decoding in a burst", burst, [q, kv, kv, cache], False
    yield "prefill", paged(Span(0, 1, slots[:5]), Span(1, TOKENS - 1, slots[5:80])), [q, cache], False
    yield "tree attention", lambda ops, *qkv: ops.tree_attention(tree, window, scale, device)(*qkv), [q, kv, kv], True
    yield "LoRA", adapted, lora, True
    yield "sampling", draw, [(3, sizes.vocab)], False
    yield "the log-softmax", score, [(3, sizes.vocab)], True
    if sizes.experts:
        ends = (torch.arange(1, sizes.experts + 1, device=device) ** 2 * TOKENS // sizes.experts**2).int()
        stack = (sizes.experts, 48, 64)
        yield "the experts' product", lambda ops, x, w: ops.grouped_linear(x, w, ends), [(TOKENS, 64), stack], True
