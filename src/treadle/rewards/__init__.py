"""Scores answers, with built-in rewards, the user's own functions, or a weighted mix."""

from treadle.rewards.config import RewardConfig, resolve_reward
from treadle.rewards.grader import Grader

__all__ = ["Grader", "RewardConfig", "resolve_reward"]
