"""Runs the decoder over one pack."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from treadle.learner.packing import Pack
from treadle.learner.policy import Policy
from treadle.model.decoder import Decoder
from treadle.model.hf.decoder import Grid, HfModel
from treadle.model.hf.tower import Placed
from treadle.model.layers.parts import Batch
from treadle.model.layers.routes import RouteCounts, Router
from treadle.model.weights import AnyDecoder
from treadle.ops import LowRank, Rotation
from treadle.runtime.device import upload
from treadle.types import Row, Scores


@dataclass(frozen=True, eq=False)
class Computed:
    """What later tokens need of a run of tokens: each layer's rotated keys and its values, and the last states."""

    keys: list[Tensor]
    values: list[Tensor]
    states: Tensor

    def tensors(self) -> list[Tensor]:
        return [self.states, *self.keys, *self.values]

    def detached(self) -> "Computed":
        """A twin in which gradients gather, instead of flowing on."""
        states, *rest = (tensor.detach().requires_grad_(tensor.requires_grad) for tensor in self.tensors())
        return Computed(rest[: len(self.keys)], rest[len(self.keys) :], states)


def score_pack(
    policy: Policy | AnyDecoder, pack: Pack, rows: Sequence[Row], recompute: bool, held: Sequence[Computed] = ()
) -> tuple[Scores, RouteCounts | None]:
    decoder, updates, value_head = _parts(policy)
    own, device = [rows[index] for index in pack.rows], decoder.device
    scored = [np.flatnonzero(row.mask) for row in own]

    def joined(arrays: Sequence[np.ndarray], dtype: torch.dtype) -> Tensor:
        return upload(np.concatenate(arrays), device, dtype)

    if isinstance(decoder, HfModel):
        grid, paths = _grid(decoder, pack, own, updates)
        states, counts = decoder(grid, recompute=recompute).flatten(0, 1), None
    else:
        (states, counts), paths = _run_decoder(decoder, updates, pack, own, recompute, held, None), pack.paths
        states = _after([each.states for each in held], states)
    hidden = states.index_select(0, joined([path[at - 1] for path, at in zip(paths, scored, strict=True)], torch.long))
    row_of_token = joined([np.full(len(at), index) for index, at in enumerate(scored)], torch.long)
    logprobs, entropy = decoder.logprobs(
        hidden,
        joined([(row.tokens if row.targets is None else row.targets)[row.mask] for row in own], torch.long),
        upload([row.temperature for row in own], device, torch.float32)[row_of_token],
        updates,
    )
    inputs = {name: joined([row.inputs[name][row.mask] for row in own], torch.float32) for name in own[0].inputs}
    values = None if value_head is None else hidden.float() @ value_head[:-1] + value_head[-1]
    scores = Scores(values=values, logprobs=logprobs, entropy=entropy, inputs=inputs, row=row_of_token, rows=len(own))
    return scores, counts


def compute_stem(
    policy: Policy | AnyDecoder, pack: Pack, rows: Sequence[Row], recompute: bool, held: Sequence[Computed]
) -> tuple[Computed, RouteCounts | None]:
    decoder, updates, _ = _parts(policy)
    assert isinstance(decoder, Decoder)
    keys: list[Tensor] = []
    values: list[Tensor] = []
    states, counts = _run_decoder(decoder, updates, pack, [rows[pack.rows[0]]], recompute, held, (keys, values))
    return Computed(keys, values, states), counts


def _parts(policy: Policy | AnyDecoder) -> tuple[AnyDecoder, Mapping[str, LowRank], Tensor | None]:
    if isinstance(policy, Policy):
        return policy.decoder, policy.adapter.updates if policy.adapter else {}, policy.value_head
    return policy, {}, None


def _run_decoder(
    decoder: Decoder,
    updates: Mapping[str, LowRank],
    pack: Pack,
    rows: Sequence[Row],
    recompute: bool,
    held: Sequence[Computed],
    record: tuple[list[Tensor], list[Tensor]] | None,
) -> tuple[Tensor, RouteCounts | None]:
    """`record` gets each layer's keys and values."""
    arch, device, ops = decoder.arch, decoder.device, decoder.ops
    plans = {window: ops.tree_attention(pack.tree, window, arch.attention_scale, device) for window in {*arch.windows}}

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation) -> Tensor:
        q, k = ops.rope(q, *rotation), ops.rope(k, *rotation)
        if record:
            v = v.contiguous()  # As a view, it would keep the whole fused projection alive.
            record[0].append(k)
            record[1].append(v)
        k, v = _after([each.keys[layer] for each in held], k), _after([each.values[layer] for each in held], v)
        return plans[arch.windows[layer]](q, k, v)

    router = Router(arch, device, _routes(pack, rows) if arch.experts else None)
    batch = Batch(
        tokens=upload(pack.tokens, device),
        positions=upload(pack.tree.positions[pack.tree.held :], device),
        attend=attend,
        route=router,
        adapters=[(slice(None), updates)] if updates else (),
    )
    states = decoder(batch, recompute=recompute)
    record = None  # A recomputed layer adds nothing, and the graph must not hold its own outputs.
    return states, router.counts() if arch.expert_layers else None


def _after(held: list[Tensor], own: Tensor) -> Tensor:
    return torch.cat([*held, own]) if held else own


def _grid(
    decoder: HfModel, pack: Pack, rows: Sequence[Row], updates: Mapping[str, LowRank]
) -> tuple[Grid, list[np.ndarray]]:
    """The pack as transformers takes it, and where each row's tokens lie in it."""
    tokens, paths = pack.tokens, pack.paths
    if not decoder.arch.trees:  # Padded on the right, where no token of a causal model sees it.
        tokens = np.zeros((len(paths), max(map(len, paths))), np.int64)
        paths = [index * tokens.shape[1] + np.arange(len(path)) for index, path in enumerate(paths)]
        tokens.flat[np.concatenate(paths)] = pack.tokens[np.concatenate(pack.paths)]
    images = [
        Placed(image, np.where(at < len(path), path.take(at, mode="clip"), -1))
        for row, path in zip(rows, paths, strict=True)
        if row.images and decoder.tower
        for image, at in zip(row.images, decoder.tower.chat.locate_images(row.tokens, row.images), strict=True)
    ]
    ids = upload(tokens, decoder.device)
    if decoder.arch.trees:
        return Grid.of_tree(ids, pack.tree, adapter=updates, images=images), paths
    return Grid(tokens=ids, adapter=updates, images=images), paths


def _routes(pack: Pack, rows: Sequence[Row]) -> np.ndarray | None:
    """The pack's routes, with -1 for rows that have none. Those never switch replay off for the others."""
    routes = None
    for row, path in zip(rows, pack.paths, strict=True):
        if row.routes is not None:
            routes = np.full((len(pack.tree.ends), *row.routes.shape[1:]), -1) if routes is None else routes
            routes[path] = row.routes[: len(path)]
    return None if routes is None else routes[pack.tree.held :]
