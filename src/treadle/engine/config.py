"""Settings of the native engine."""

from typing import Literal

from pydantic import Field

from treadle.settings import Settings


class EngineConfig(Settings):
    """The native sampler. Its limits change speed and memory, never what is sampled."""

    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The sampler's precision. `auto` shares the learner's weights; any other makes a copy, and widens the gap."""
    cache_mb: float | None = Field(None, gt=0)
    """The KV cache's budget in MiB. The default is a quarter of free memory, taken only as it is needed."""
    max_sequences: int = Field(256, ge=1)
    """The most sequences in one batch. Others wait."""
    prefill_tokens: int = Field(1024, ge=1)
    """The most prompt tokens in one batch. A longer prompt is read in chunks."""
