"""A learner's pass of the decoder over a prefix tree."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from treadle.model.families.architecture import Architecture
from treadle.model.hf.tower import LoneTower
from treadle.model.images import ImagesInBatch
from treadle.model.layers.parts import Batch
from treadle.model.layers.routes import Router, routes_in_tree
from treadle.model.protocol import Computed, TreeBatch, TreeOutput
from treadle.ops import Ops, Rotation, Tree
from treadle.ops.recurrence import TreeRecurrence
from treadle.runtime.device import upload


class TreePass:
    """One forward pass over a `TreeBatch`, with its attention plans, its images and its routes."""

    def __init__(
        self, arch: Architecture, ops: Ops, tower: LoneTower | None, device: torch.device, batch: TreeBatch
    ) -> None:
        self._arch = arch
        self._ops = ops
        self._device = device
        self._given = batch
        self._long = self._short = None
        if arch.short_until and batch.tree.positions.max() >= arch.short_until:
            self._short = np.flatnonzero(batch.tree.positions < arch.short_until)
            self._long = np.arange(len(batch.tokens) + len(self._short)) < len(batch.tokens)
            batch = _with_copy_of(batch, self._short)
        self._batch = batch
        tree = batch.tree
        self._images = ImagesInBatch(arch, tower, tree.positions[tree.held :])
        for row, path in zip(batch.rows, batch.paths, strict=True):
            if row.images and tower:
                self._images.add(row.images, tower.chat.locate_images(row.tokens, row.images), path - tree.held, path)
        self._plans = [
            self._images.seeing_whole(ops.tree_attention(tree, kind.window, arch.attention_scale, device), kind, device)
            for kind in arch.kinds
        ]
        self._left: dict[int, list[Tensor]] | None = {} if batch.is_prefix else None

    def run(self, forward: Callable[..., Tensor], dtype: torch.dtype) -> TreeOutput:
        arch = self._arch
        device = self._device
        batch = self._batch
        recurrence = None
        if arch.taps:
            held = batch.held[-1].left if batch.held else {}
            recurrence = TreeRecurrence(self._ops, batch.tree, arch.taps, device, held)
            recurrence.left = self._left
        router = Router(arch, device, routes_in_tree(batch.tree, batch.rows, batch.paths) if arch.experts else None)
        adapters = [(slice(None), batch.updates)] if batch.updates else []
        tokens = Batch(
            tokens=upload(batch.tokens, device),
            positions=upload(self._images.positions, device),
            long=None if self._long is None else upload(self._long, device),
            attend=self._attend,
            recurrence=recurrence,
            images=self._images.features(device, dtype, adapters),
            route=router,
            adapters=adapters,
        )
        states = forward(tokens, recompute=batch.recompute)
        if self._short is not None:
            own = len(self._given.tokens)
            states = states[:own].index_copy(0, upload(self._short, device), states[own:])
        # A recomputed layer adds nothing, and the graph must not hold its own outputs.
        computed = Computed(self._left or {}, states)
        self._left = None
        if recurrence:
            recurrence.left = None
        return TreeOutput(computed, batch.paths, router.counts() if arch.expert_layers else None)

    def _attend(
        self, layer: int, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation, sinks: Tensor | None = None
    ) -> Tensor:
        q = self._ops.rope(q, *rotation)
        k = self._ops.rope(k, *rotation)
        source = self._arch.specs[layer].source
        if self._left is not None and source == layer:
            v = v.contiguous()  # As a view, it would keep the whole fused projection alive.
            self._left[layer] = [k, v]
        if held := [each.left[source] for each in self._batch.held]:
            k, v = (torch.cat(parts) for parts in zip(*held, [k, v], strict=True))
        return self._plans[self._arch.kind_of[layer]](q, k, v, sinks)


def _with_copy_of(batch: TreeBatch, tokens: np.ndarray) -> TreeBatch:
    """The batch with a second tree, which holds a copy of these tokens.

    LongRoPE turns all of a sequence differently once it is long. Its early tokens were drawn while it was short, so
    they are scored in a second tree, of the short tokens alone.
    """
    tree = batch.tree
    size = len(batch.tokens)
    ends = size + np.searchsorted(tokens, tree.ends[tokens])
    both = Tree(np.r_[tree.positions, tree.positions[tokens]], np.r_[tree.ends, ends])
    return replace(batch, tokens=np.r_[batch.tokens, batch.tokens[tokens]], tree=both)
