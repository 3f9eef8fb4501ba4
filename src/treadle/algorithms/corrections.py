"""Corrections for tokens that were drawn from another policy than the learner's."""

import torch
from torch import Tensor

from treadle.algorithms.config import AlgorithmConfig, Level
from treadle.algorithms.losses import LOG_RATIO_LIMIT
from treadle.types import Scores


def sequence_sum(numbers: Tensor, scores: Scores) -> Tensor:
    """For each token, the sum over its row."""
    return numbers.new_zeros(scores.rows).index_add(0, scores.row, numbers)[scores.row]


def sequence_mean(numbers: Tensor, scores: Scores) -> Tensor:
    return sequence_sum(numbers, scores) / sequence_sum(torch.ones_like(numbers), scores)


def ratio_at(level: Level, log_ratios: Tensor, scores: Scores) -> Tensor:
    """Each token's importance ratio: its own, its sequence's product, or that sequence's geometric mean."""
    if level == "sequence":
        log_ratios = sequence_sum(log_ratios, scores)
    elif level == "geometric":
        log_ratios = sequence_mean(log_ratios, scores)
    return log_ratios.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp()


def importance_weights(ratio: Tensor, config: AlgorithmConfig) -> Tensor:
    """Truncated (TIS) or masked (MIS) importance weights."""
    bounded = ratio.clamp(config.weight_low, config.weight_high)
    return bounded if config.weight_mode == "truncate" else ratio * (bounded == ratio)


def rejected(ratio: Tensor, config: AlgorithmConfig) -> Tensor:
    """Which tokens rejection sampling leaves out."""
    return (ratio < config.reject_low) | (ratio > config.reject_high)
