"""The check that a weight sync arrived, by excerpts of the tensors on both sides."""

import torch
from torch import Tensor

from treadle.errors import ProofFailed
from treadle.model.excerpts import read_excerpts
from treadle.protocols import ProvableSampler
from treadle.types import Weights

SUBNORMAL = 1e-37
"""Some processors round anything smaller to 0."""


def prove_published(sampler: ProvableSampler, weights: Weights) -> None:
    """Raises ProofFailed unless every replica of the sampler holds these weights."""
    problem = f"The weights of version {weights.version} did not reach the sampler"
    if (version := sampler.version(weights.adapter)) != weights.version:
        raise ProofFailed(f"{problem}: it still has version {version}.")
    published = read_excerpts(weights.tensors)
    for held in sampler.weight_excerpts(weights.adapter):
        for name, values in published.items():
            if name not in held:
                raise ProofFailed(f"{problem}: it has no {name}.")
            if not _is_copy(held[name], values):
                raise ProofFailed(f"{problem}: its {name} is not the one that was published.")


def _is_copy(held: Tensor, published: Tensor) -> bool:
    rounded = published.to(held.dtype).float()
    return held.shape == rounded.shape and torch.allclose(held.float(), rounded, rtol=0, atol=SUBNORMAL, equal_nan=True)
