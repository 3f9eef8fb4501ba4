"""Group estimators: the rewards of one group's graded episodes in, their advantages out."""

from torch import Tensor


def centred(rewards: Tensor) -> Tensor:
    # Measured from a member first, so that equal rewards give exactly 0 and their rows can be skipped.
    offsets = rewards - rewards[0]
    return offsets - offsets.mean()


def grpo(rewards: Tensor) -> Tensor:
    """A group of one has nothing to be compared with, so its advantage is 0."""
    return centred(rewards) / (rewards.std() + 1e-6) if len(rewards) > 1 else centred(rewards)


ADVANTAGES = {"grpo": grpo, "dr_grpo": centred}
