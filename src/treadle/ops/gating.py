"""The gates of today's models, as one formula, so that one kernel serves them all."""

import math
from typing import NamedTuple


class Gating(NamedTuple):
    """A gated activation.

    `sigmoid(slope * g + cubic * g**3) * g * (u + shift)`, once the gate g and the value u are held to the limit.
    """

    slope: float = 1.0
    cubic: float = 0.0
    times_gate: bool = True
    """Without it, the factor g is left out."""
    limit: float = math.inf
    shift: float = 0.0


_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)

SILU = Gating()
SIGMOID = Gating(times_gate=False)
GELU = Gating(_GELU_SLOPE, _GELU_SLOPE * 0.044715)
"""The tanh form."""
