"""Learns from a template which tokens end a model's turn. A base model's config often names none of them."""

from collections.abc import Set
from dataclasses import dataclass

from treadle.chat.response_format import Marks
from treadle.chat.template import ANSWER, ANSWERED, ASKED, NEXT_QUESTION, Template


@dataclass(frozen=True)
class Endings:
    stops: tuple[int, ...]
    """What a model writes to end an answer: in the last turn, and in earlier ones where that differs."""
    closers: frozenset[int]
    """Tokens that only close a turn, so that any stop token can stand for them. GLM's open the next turn instead."""
    inside: frozenset[int]
    """Control tokens that come in the middle of a turn."""
    answer_end: str
    """What stands between an answer and its stop token."""


def learn_endings(template: Template, declared: Set[int], marks: Marks | None) -> Endings:
    following = {"role": "user", "content": NEXT_QUESTION}
    last, earlier = (
        template.tried(messages).partition(ANSWER)[2].partition(NEXT_QUESTION)[0]
        for messages in ([ASKED, ANSWERED], [ASKED, ANSWERED, following])
    )
    inside = frozenset(template.control_tokens(marks.end) if marks else ())
    after_last = template.control_tokens(last)
    after_earlier = template.control_tokens(earlier)
    always = [token for token in after_last if token in after_earlier]
    stop = next((token for token in always if token in declared), None)
    if stop is None:
        stop = next((token for token in after_last if token not in inside), None)
    between_turns = [stop] if stop in after_earlier else after_earlier[:1]
    stops = [token for token in (stop, *between_turns) if token is not None and token not in inside]
    stop_text = template.tokenizer.decode([stop]).strip() if stop is not None else ""
    return Endings(
        stops=tuple(dict.fromkeys(stops)),
        closers=frozenset() if stop is None else frozenset({stop, *between_turns}),
        inside=inside,
        answer_end=last.partition(stop_text)[0].strip() if stop_text else "",
    )
