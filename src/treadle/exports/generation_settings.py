"""Makes an export stop and draw, in transformers and vLLM, as the model did in its run."""

import json
import logging
from pathlib import Path
from typing import Any

from treadle.chat import Chat
from treadle.config.run import Config
from treadle.runtime.hub import model_folder, read_json

log = logging.getLogger(__name__)

FILE = "generation_config.json"
_KEPT = (
    "bos_token_id",
    "pad_token_id",
    "do_sample",
    "max_new_tokens",
    "max_length",
    "use_cache",
    "cache_implementation",
)
"""The base's settings that an export keeps. Its penalties and cut-offs were not in force in the run."""


def write_generation_settings(config: Config, chat: Chat, to: Path) -> None:
    base = model_folder(config.model)
    shape = read_json(base / "config.json")
    shape |= shape.get("text_config", {})
    shipped = read_json(base / FILE) if (base / FILE).is_file() else shape
    strings = {stop: chat.encode_text(stop) for stop in config.rollout.stop}
    added = chat.tokenizer.added_tokens_decoder
    own_tokens = {stop: tokens[0] for stop, tokens in strings.items() if len(tokens) == 1 and tokens[0] in added}
    stops = list(dict.fromkeys([*_listed(shipped.get("eos_token_id")), *chat.stop_ids, *own_tokens.values()]))

    settings = {key: shipped[key] for key in _KEPT if shipped.get(key) is not None} | {"eos_token_id": stops}
    if "max_new_tokens" in settings:  # vLLM takes it as the most that any request may ask for.
        settings["max_new_tokens"] = max(settings["max_new_tokens"], config.rollout.max_tokens)
    if settings.get("do_sample"):
        settings |= {name: getattr(config.rollout.sampling(), name) for name in ("temperature", "top_k", "top_p")}
    if padding := list(range(chat.vocab_size, shape.get("vocab_size", 0))):
        settings["suppress_tokens"] = padding
    (to / FILE).write_text(json.dumps(settings, indent=2) + "\n")

    # `stop_strings` in the file would make `generate` raise unless it is also given the tokenizer.
    if others := [stop for stop in strings if stop not in own_tokens]:
        log.warning("The run stopped at %s. Pass that as `stop_strings` to transformers, or `stop` to vLLM.", others)
    if not (to / "config.json").is_file() and set(stops) - {*_listed(shipped.get("eos_token_id"))}:
        log.warning(
            "The base's own settings do not end a turn where the run did, and an adapter cannot change them. Pass "
            "eos_token_id=%s when you generate, or export with --merge.",
            stops,
        )


def _listed(ids: Any) -> list[int]:
    if ids is None:
        return []
    return ids if isinstance(ids, list) else [ids]
