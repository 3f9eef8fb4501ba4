"""Migrates a stored config that spells out defaults which have since changed."""

from typing import Any


def without_old_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """A stored config, without the old defaults that stood beside `server` or vLLM and had no effect there."""
    config = dict(config)
    engine, learner, vllm = (config.get(section) or {} for section in ("engine", "learner", "vllm"))
    samples_elsewhere = config.get("server") or vllm.get("launch") or vllm.get("urls")
    if engine.get("prefill_tokens") == 1024 and samples_elsewhere:
        config["engine"] = engine | {"prefill_tokens": None}
    if learner.get("recompute") is False and config.get("server"):
        config["learner"] = learner | {"recompute": "auto"}
    return config
