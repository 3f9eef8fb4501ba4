"""The hash by which a producer knows that it has the same rows and settings as its trainer."""

import re
from typing import Any

from treadle.inputs.loading import Inputs
from treadle.rollout.constraint_keys import CONSTRAINT_KEYS
from treadle.types import derive_seed

RUN_KEYS = ("model", "quantize", "seed", "deterministic", "reward", "environment", "chat")
ROLLOUT_KEYS = ("temperature", "max_tokens", "stop", "max_turns", "max_episode_tokens", "top_k", "top_p", "keep_stop")


def orders_digest(inputs: Inputs) -> str:
    """A hash of all that decides a graded episode. Of a path only the last part counts, as machines differ."""
    config = inputs.config
    keys: dict[str, Any] = dict.fromkeys(RUN_KEYS, True)
    keys["data"] = {"shuffle"}
    keys["rollout"] = {*ROLLOUT_KEYS, *CONSTRAINT_KEYS}
    if config.mix:
        keys["mix"] = True
    settings = config.model_dump_json(include=keys)
    without_folders = re.sub(r'"[^"]*/', '"', settings)
    return f"{derive_seed(inputs.digest, without_folders):x}"
