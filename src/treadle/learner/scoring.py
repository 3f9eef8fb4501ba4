"""Runs the decoder over one pack."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from treadle.learner.packing import Pack
from treadle.learner.policy import Policy
from treadle.model.decoder import Decoder
from treadle.model.parts import Batch
from treadle.model.routes import RouteCounts, Router
from treadle.model.weights import AnyDecoder
from treadle.model.wrapped.decoder import Grid, Wrapped
from treadle.model.wrapped.tower import Placed
from treadle.ops import LowRank, Rotation
from treadle.types import Row, Scores


def score_pack(
    policy: Policy | AnyDecoder, pack: Pack, rows: Sequence[Row], recompute: bool
) -> tuple[Scores, RouteCounts]:
    decoder, adapter, value_head = (
        (policy.decoder, policy.adapter, policy.value_head) if isinstance(policy, Policy) else (policy, None, None)
    )
    device, updates = decoder.device, adapter.updates if adapter else {}
    own = [rows[index] for index in pack.rows]
    scored = [np.flatnonzero(row.mask) for row in own]

    def joined(arrays: Sequence[np.ndarray], dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(np.concatenate(arrays)).to(device, dtype)

    if isinstance(decoder, Wrapped):
        grid, paths = _grid(decoder, pack, own, updates)
        states, counts = decoder(grid, recompute=recompute).flatten(0, 1), RouteCounts(0, 0, 0, np.empty(0))
    else:
        router, paths = Router(decoder.arch, device, _routes(pack, own) if decoder.arch.experts else None), pack.paths
        states, counts = decoder(_batch(decoder, pack, router, updates), recompute=recompute), router.counts()
    hidden = states.index_select(0, joined([path[at - 1] for path, at in zip(paths, scored, strict=True)], torch.long))
    row_of_token = joined([np.full(len(at), index) for index, at in enumerate(scored)], torch.long)
    logprobs, entropy = decoder.logprobs(
        hidden,
        joined([(row.tokens if row.targets is None else row.targets)[row.mask] for row in own], torch.long),
        torch.tensor([row.temperature for row in own], dtype=torch.float32, device=device)[row_of_token],
        updates,
    )
    inputs = {name: joined([row.inputs[name][row.mask] for row in own], torch.float32) for name in own[0].inputs}
    values = None if value_head is None else hidden.float() @ value_head[:-1] + value_head[-1]
    scores = Scores(values=values, logprobs=logprobs, entropy=entropy, inputs=inputs, row=row_of_token, rows=len(own))
    return scores, counts


def _batch(decoder: Decoder, pack: Pack, router: Router, updates: Mapping[str, LowRank]) -> Batch:
    arch, device = decoder.arch, decoder.device
    plans = {w: decoder.ops.tree_attention(pack.tree, w, arch.attention_scale, device) for w in {*arch.windows}}

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation) -> Tensor:
        return plans[arch.windows[layer]](decoder.ops.rope(q, *rotation), decoder.ops.rope(k, *rotation), v)

    return Batch(
        tokens=torch.from_numpy(pack.tokens).to(device),
        positions=torch.from_numpy(pack.tree.positions).to(device),
        attend=attend,
        route=router,
        adapters=[(slice(None), updates)] if updates else (),
    )


def _grid(
    decoder: Wrapped, pack: Pack, rows: Sequence[Row], updates: Mapping[str, LowRank]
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
    ids = torch.from_numpy(tokens).to(decoder.device)
    if decoder.arch.trees:
        return Grid.of_tree(ids, pack.tree, adapter=updates, images=images), paths
    return Grid(tokens=ids, adapter=updates, images=images), paths


def _routes(pack: Pack, rows: Sequence[Row]) -> np.ndarray | None:
    """The pack's routes, with -1 for rows that have none. Those never switch replay off for the others."""
    routes = None
    for row, path in zip(rows, pack.paths, strict=True):
        if row.routes is not None:
            routes = np.full((len(pack.tokens), *row.routes.shape[1:]), -1) if routes is None else routes
            routes[path] = row.routes[: len(path)]
    return routes
