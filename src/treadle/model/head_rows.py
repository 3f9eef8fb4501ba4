"""The product of hidden states with some rows of an output head."""

from dataclasses import replace

from torch import Tensor

from treadle.ops import Matrix, Ops
from treadle.ops.reference import Updates


def gathered_product(
    hidden_TD: Tensor, ids_N: Tensor, rows_ND: Tensor, bias_V: Tensor | None, updates: Updates
) -> Tensor:
    """The head's outputs for `ids`, whose weights are `rows`. They are few, so float32 costs little."""
    bias = None if bias_V is None else bias_V[ids_N].float()
    columns = (slice(0, len(ids_N)),)
    narrowed = [(run, replace(update, b=(update.b[0][ids_N],), columns=columns)) for run, update in updates]
    return Ops().linear(hidden_TD.float(), Matrix(rows_ND.float()), bias, narrowed)
