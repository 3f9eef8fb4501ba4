"""Policy losses, per token, to be minimised."""

import torch
from torch import Tensor

from treadle.algorithms.config import AlgorithmConfig

LOG_RATIO_LIMIT = 20.0  # Clamped before the exponential: a clip after it gives a finite loss but a NaN gradient.


def ppo(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, config: AlgorithmConfig) -> Tensor:
    ratio = (logprobs - old_logprobs).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp()
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - config.clip_low, 1 + config.clip_high))


LOSSES = {"ppo": ppo}
