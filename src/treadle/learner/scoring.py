"""Runs the decoder over one pack."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from treadle.learner.packing import Pack
from treadle.learner.policy import Policy
from treadle.model.decoder import Decoder
from treadle.model.parts import Batch
from treadle.model.routes import Router
from treadle.types import Row, Scores


def score_pack(policy: Policy | Decoder, pack: Pack, rows: Sequence[Row], recompute: bool) -> tuple[Scores, Router]:
    decoder, adapter, value_head = (
        (policy.decoder, policy.adapter, policy.value_head) if isinstance(policy, Policy) else (policy, None, None)
    )
    arch, device = decoder.arch, decoder.device
    own = [rows[index] for index in pack.rows]
    scored = [np.flatnonzero(row.mask) for row in own]

    def joined(arrays: Sequence[np.ndarray], dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(np.concatenate(arrays)).to(device, dtype)

    plans = {w: decoder.ops.tree_attention(pack.tree, w, arch.attention_scale, device) for w in {*arch.windows}}
    router = Router(arch, device, _routes(pack, own) if arch.experts else None)
    batch = Batch(
        tokens=torch.from_numpy(pack.tokens).to(device),
        positions=torch.from_numpy(pack.tree.positions).to(device),
        attend=lambda layer, q, k, v: plans[arch.windows[layer]](q, k, v),
        route=router,
        adapters=[(slice(None), adapter.updates)] if adapter else (),
    )
    predictors = joined([path[at - 1] for path, at in zip(pack.paths, scored, strict=True)], torch.long)
    hidden = decoder(batch, recompute=recompute).index_select(0, predictors)
    row_of_token = joined([np.full(len(at), index) for index, at in enumerate(scored)], torch.long)
    logprobs, entropy = decoder.logprobs(
        hidden,
        joined([(row.tokens if row.targets is None else row.targets)[row.mask] for row in own], torch.long),
        torch.tensor([row.temperature for row in own], dtype=torch.float32, device=device)[row_of_token],
        adapter.updates if adapter else None,
    )
    inputs = {name: joined([row.inputs[name][row.mask] for row in own], torch.float32) for name in own[0].inputs}
    values = None if value_head is None else hidden.float() @ value_head[:-1] + value_head[-1]
    scores = Scores(values=values, logprobs=logprobs, entropy=entropy, inputs=inputs, row=row_of_token, rows=len(own))
    return scores, router


def _routes(pack: Pack, rows: Sequence[Row]) -> np.ndarray | None:
    """The pack's routes, with -1 for rows that have none. Those never switch replay off for the others."""
    routes = None
    for row, path in zip(rows, pack.paths, strict=True):
        if row.routes is not None:
            routes = np.full((len(pack.tokens), *row.routes.shape[1:]), -1) if routes is None else routes
            routes[path] = row.routes[: len(path)]
    return routes
