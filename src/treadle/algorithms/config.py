"""Settings of the algorithm."""

from pydantic import Field

from treadle.settings import Settings


class AlgorithmConfig(Settings):
    """How rewards become a gradient."""

    advantage: str = "grpo"
    """How a group's rewards become advantages."""
    loss: str = "ppo"
    """The policy loss."""
    reducer: str = "token_mean"
    """How token losses are averaged over a step."""
    clip_low: float = Field(0.2, ge=0)
    """The ratio is clipped below at 1 - clip_low."""
    clip_high: float = Field(0.2, ge=0)
    """The ratio is clipped above at 1 + clip_high."""
    mask_truncated: bool = False
    """Train nothing of an answer that was cut off. Its reward still counts in its group's baseline."""
