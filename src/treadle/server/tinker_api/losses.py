"""Tinker's losses. They are plain sums: any averaging is in the weights or advantages that the client sends."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from treadle.chat_api.refusals import Refusal
from treadle.errors import suggest
from treadle.types import Scores

LOW = "clip_low_threshold"
HIGH = "clip_high_threshold"
POLICY_INPUTS = ("logprobs", "advantages")
MOST_RATIO = 4.0
Config = Mapping[str, float]


@dataclass(frozen=True)
class TinkerLoss:
    per_token: Callable[[Scores, Config], Tensor]
    inputs: tuple[str, ...]
    """What a datum holds besides `target_tokens`."""
    config: Config = field(default_factory=dict)

    def __call__(self, scores: Scores) -> tuple[Tensor, dict[str, Tensor]]:
        return self.per_token(scores, self.config).sum(), {}


def _cross_entropy(scores: Scores, _: Config) -> Tensor:
    return -scores.inputs["weights"] * scores.logprobs


def _importance_sampling(scores: Scores, _: Config) -> Tensor:
    return -_log_ratio(scores).exp() * scores.inputs["advantages"]


def _ppo(scores: Scores, config: Config) -> Tensor:
    return _clipped(_log_ratio(scores).exp(), scores.inputs["advantages"], config)


def _cispo(scores: Scores, config: Config) -> Tensor:
    weight = _log_ratio(scores).detach().exp().clamp(config[LOW], config[HIGH])
    return -weight * scores.logprobs * scores.inputs["advantages"]


def _dro(scores: Scores, config: Config) -> Tensor:
    penalty = config["beta"] / 2 * _log_ratio(scores) ** 2
    return -scores.logprobs * scores.inputs["advantages"] + penalty * _sampled(scores)


def _gspo(scores: Scores, config: Config) -> Tensor:
    def row_sum(values: Tensor) -> Tensor:
        return values.new_zeros(scores.rows).index_add(0, scores.row, values)[scores.row]

    mask = scores.inputs["sequence_ratio_mask"]
    mean = row_sum(mask * _log_ratio(scores).detach()) / row_sum(mask).clamp(min=1e-12)
    return _clipped((mean + scores.logprobs - scores.logprobs.detach()).exp(), scores.inputs["advantages"], config)


def _stable_reinforce(scores: Scores, config: Config) -> Tensor:
    """An approximation, as the original is unpublished: REINFORCE with a truncated ratio, and a KL to the sampler."""
    log_ratio = _log_ratio(scores)
    kl = (log_ratio.expm1() - log_ratio) * _sampled(scores)
    return _cispo(scores, {LOW: 0.0, HIGH: MOST_RATIO}) + config["kl_coeff"] * kl


def _log_ratio(scores: Scores) -> Tensor:
    return scores.logprobs - scores.inputs["logprobs"]


def _sampled(scores: Scores) -> Tensor:
    """The mask of sampled tokens, which a datum lacks. Its prompt is where log-prob and advantage are both 0."""
    return (scores.inputs["logprobs"] != 0) | (scores.inputs["advantages"] != 0)


def _clipped(ratio: Tensor, advantages: Tensor, config: Config) -> Tensor:
    return -torch.minimum(ratio * advantages, ratio.clamp(config[LOW], config[HIGH]) * advantages)


LOSSES = {
    "cross_entropy": TinkerLoss(_cross_entropy, ("weights",)),
    "importance_sampling": TinkerLoss(_importance_sampling, POLICY_INPUTS),
    "ppo": TinkerLoss(_ppo, POLICY_INPUTS, {LOW: 0.8, HIGH: 1.2}),
    "cispo": TinkerLoss(_cispo, POLICY_INPUTS, {LOW: 0.0, HIGH: MOST_RATIO}),
    "dro": TinkerLoss(_dro, POLICY_INPUTS, {"beta": 0.05}),
    "gspo": TinkerLoss(_gspo, (*POLICY_INPUTS, "sequence_ratio_mask"), {LOW: 1 - 3e-4, HIGH: 1 + 4e-4}),
    "stable_reinforce": TinkerLoss(_stable_reinforce, POLICY_INPUTS, {"kl_coeff": 0.01}),
}


def choose_loss(name: str, settings: Config) -> TinkerLoss:
    if name not in LOSSES:
        raise Refusal(f"This server does not support the loss {name!r}. {suggest(name, LOSSES)}")
    loss = LOSSES[name]
    if unknown := sorted(settings.keys() - loss.config.keys()):
        raise Refusal(f"{name} has no setting {unknown[0]!r}. It has: {', '.join(loss.config) or 'none'}.")
    config = {**loss.config, **settings}
    if LOW in config and not config[LOW] <= config[HIGH]:
        raise Refusal(f"{LOW} must be at most {HIGH}. Both are ratios, such as 0.8 and 1.2.")
    return replace(loss, config=config)
