"""Migrates the config of a run that began before `data.pinned`, so that its rows are read as its release read them."""

from typing import Any

from treadle.data.sources import location_of

# These are history. They must not follow the names that are recognised today.
_PROMPTS = ["prompt", "question", "problem", "messages", "instruction", "input"]
_ANSWERS = ["answer", "reward_model.ground_truth", "ground_truth", "label"]
_WORKED = ["solution", "output"]
_REPLIES = ["completion", "response", *_ANSWERS, *_WORKED]
_FINAL = ["final_answer", "expected_answer", "gold_answer", "correct_answer", "reference_answer"]
_LOGGED = ["response.choices.0.message", "response.body.choices.0.message"]
_FIRST = {"prompts": _PROMPTS, "answers": [*_ANSWERS, *_WORKED], "replies": _REPLIES, "extras": False}
_SECOND = {
    "prompts": [*_PROMPTS, "conversations", "conversation", "request.messages", "body.messages", "query"],
    "answers": [*_ANSWERS, *_FINAL, *_WORKED, "answers.text", "answers", "answerkey", "gold", "target", *_LOGGED],
    "replies": [*_LOGGED, *_REPLIES, *_FINAL, "target"],
}


def with_data_pinned(record: dict[str, Any]) -> dict[str, Any]:
    """A run's `config.json`, in which each source has the columns and the encoding that it was read with."""
    config = record["config"]
    data = config.get("data") if isinstance(config, dict) else None
    if not isinstance(data, dict) or "pinned" in data:
        return record
    sources = [data.get("train"), *(data.get("eval") or {}).values(), (config.get("warmup") or {}).get("data")]
    sources += [source.get("train") for source in (config.get("mix") or {}).values()]
    locations = dict.fromkeys(location_of(source) for source in sources if source and isinstance(source, str))
    names = _SECOND if "drop_repeats" in data else _FIRST
    pinned = [{"source": location, "encoding": "cp1252", **names} for location in locations]
    return record | {"config": config | {"data": data | {"pinned": pinned}}}
