"""The model's operators. `Ops` is the plain form of each; a subclass swaps in faster twins.

Tensor names end in their axes: T tokens, S cache slots, D model width, H query heads, G key-value heads,
K head width, V vocabulary.
"""

from treadle.ops.layouts import Attend, Decoding, LowRank, Rotation, Span, Tree
from treadle.ops.matrix import Matrix
from treadle.ops.reference import Ops, Prelude
from treadle.ops.resolving import choose_ops
from treadle.ops.trial import Sizes

__all__ = [
    "Attend",
    "Decoding",
    "LowRank",
    "Matrix",
    "Ops",
    "Prelude",
    "Rotation",
    "Sizes",
    "Span",
    "Tree",
    "choose_ops",
]
