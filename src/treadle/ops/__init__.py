"""The model's operators. `Ops` is the plain form of each; a subclass swaps in faster twins.

Tensor names end in their axes: T tokens, S cache slots, D model width, H query heads, G key-value heads,
K head width, V vocabulary, C channels, W taps of a convolution, N runs of tokens.
"""

from treadle.ops.layouts import Attend, Decoding, DeltaInputs, LowRank, Rotation, Span, TokenRuns, Tree
from treadle.ops.matrix import Matrix
from treadle.ops.reference import Ops, Prelude
from treadle.ops.resolving import choose_ops
from treadle.ops.trial import Sizes

__all__ = [
    "Attend",
    "Decoding",
    "DeltaInputs",
    "LowRank",
    "Matrix",
    "Ops",
    "Prelude",
    "Rotation",
    "Sizes",
    "Span",
    "TokenRuns",
    "Tree",
    "choose_ops",
]
