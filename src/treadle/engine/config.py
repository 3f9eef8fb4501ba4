"""Settings of the native engine."""

from pydantic import Field

from treadle.settings import Settings


class EngineConfig(Settings):
    """The limits of the sampler. They change speed and memory, never what is sampled."""

    cache_mb: float | None = Field(None, gt=0)
    """The KV cache's budget in MiB. The default is a quarter of free memory, taken only as it is needed."""
    max_sequences: int = Field(256, ge=1)
    """The most sequences in one batch. Others wait."""
    prefill_tokens: int = Field(1024, ge=1)
    """The most prompt tokens in one batch. A longer prompt is read in chunks."""
