"""The settings that papers go by. Those that clip make several updates a step, since the first is never clipped."""

from typing import Any, Literal

Preset = Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "ppo", "sft"]

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"advantage": "dr_grpo", "reducer": "constant"},
    "dapo": {"clip_high": 0.28, "dynamic_sampling": True, "overlong_penalty": 1.0, "mini_batches": 4},
    "gspo": {"loss": "gspo", "reducer": "sequence_mean", "clip_low": 3e-4, "clip_high": 4e-4, "mini_batches": 4},
    "cispo": {"loss": "cispo", "clip_low": 1.0, "clip_high": 4.0, "mini_batches": 4},
    "ppo": {"advantage": "gae", "gae_lambda": 0.95, "kl_coef": 0.001, "kl_in": "reward", "mini_batches": 4},
    "sft": {"loss": "sft"},
}
