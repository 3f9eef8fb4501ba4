"""An episode as TRL and verl hand it to a reward: decoded from its ids, with nothing that the template wrote before."""

import copy
from typing import Any

from treadle.chat.response_format import ResponseFormat
from treadle.rewards.reward import Attempt, EpisodeTokens, RunFacts
from treadle.types import Message


def response_ids(attempt: Attempt) -> list[int]:
    """All that follows the first prompt, tools' results among it."""
    episode = attempt.episode
    return list(episode.tokens[episode.turns[0].start :] if episode else attempt.tokens)


def response_text(attempt: Attempt, facts: RunFacts) -> str:
    if attempt.episode is None or attempt.episode.has_other_answer or facts.tokenizer is None:
        return facts.without_special_tokens(attempt.completion)
    return facts.tokenizer.decode(response_ids(attempt), skip_special_tokens=True)


def response_messages(attempt: Attempt, facts: RunFacts) -> list[Message]:
    """The model's turns, and what came between them."""
    episode = attempt.episode
    messages = copy.deepcopy(attempt.turns)
    if len(messages) <= 1 and (episode is None or episode.has_other_answer or facts.tokenizer is None):
        return [{"role": "assistant", "content": response_text(attempt, facts)}]
    if episode is None or facts.tokenizer is None:
        return messages
    for at, turn in zip(episode.places, episode.turns, strict=True):
        index = at - len(attempt.opening)
        messages[index] = _turn(messages[index], episode, turn, attempt.format, facts)
    return [{key: value for key, value in each.items() if key != "tool_call_id"} for each in messages]


def _turn(message: Message, episode: EpisodeTokens, turn: slice, format: ResponseFormat, facts: RunFacts) -> Message:
    """TRL parses a turn if the tokenizer says how, or if there are tools. Otherwise it is plain text."""
    tokenizer = facts.tokenizer
    ids = list(episode.tokens[turn])
    plain: Message = {"role": "assistant", "content": tokenizer.decode(ids, skip_special_tokens=True)}
    if getattr(tokenizer, "response_template", None) is not None:
        return _by_tokenizer(tokenizer, ids, list(episode.tokens[: turn.start]), episode.tools) or plain
    if not episode.tools:
        return plain
    reasoning = ""
    content = message["content"]
    for marks in format.marks:
        thought, content = marks.split(content)
        reasoning += thought
    apart = {"reasoning_content": reasoning.strip()} if reasoning.strip() else {}
    return message | apart | {"content": content.strip()}


def _by_tokenizer(tokenizer: Any, ids: list[int], prompt: list[int], tools: Any) -> Message | None:
    try:
        parsed = tokenizer.parse_response(ids, prefix=prompt, tools=tools)
    except (ValueError, TypeError):  # The model wrote a broken call.
        return None
    return parsed and parsed | {"content": (parsed.get("content") or "").removesuffix(tokenizer.eos_token)}
