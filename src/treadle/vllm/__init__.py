"""A Sampler whose work is done by vLLM servers, over HTTP. vLLM itself is never imported."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.vllm.sampler import VllmSampler

__all__ = ["VllmSampler"]


def __getattr__(name: str) -> Any:
    """Loading `config` must not import torch."""
    if name not in __all__:
        raise AttributeError(name)
    from treadle.vllm.sampler import VllmSampler

    return VllmSampler
