"""The `choice` reward, for multiple-choice questions."""

import re
from collections.abc import Sequence

from treadle.errors import TreadleError
from treadle.rewards.answers import marked_answer
from treadle.rewards.reward import Attempt, Reward, Ungraded, place
from treadle.types import Task

_MARKUP = re.compile(r"\\(?:text|math)[a-z]*|[*_`${}]")
_ALONE = re.compile(r"[(\[]?([A-Za-z])[)\]]?\.?")
_LABEL = re.compile(r"^\(?([A-Z])[).:](?!\S)", re.MULTILINE)
_STATEMENT = re.compile(
    r"""
    (?i:\b(?:answer|option|choice)(?:\ is:?|:)\s*(?:option\ )?) [(\[]?
    (?![AI]\ (?!because|since|or\b|and\b)[a-z])          # The words "A" and "I".
    (?P<letter>[A-Z]\b|[a-z](?=[)\]]|\.?$))
    (?P<hedge>[)\]]?(?:,?\ (?:or|and)\ |,\ ?|/)[(\[]?[A-Z]\b)?
    """,
    re.VERBOSE | re.MULTILINE,
)


class Choice(Reward):
    """1 if the reply settles on the gold letter."""

    async def score(self, attempt: Attempt) -> float:
        gold = _chosen_letter(attempt.gold)
        if gold is None:
            raise Ungraded(f"the row's answer {attempt.gold[:80]!r} is not a letter")
        return float(_chosen_letter(attempt.reply, attempt.finished) == gold)

    def check(self, tasks: Sequence[Task]) -> None:
        super().check(tasks)
        for task in tasks:
            if task.answer.strip() and _chosen_letter(task.answer) is None:
                raise TreadleError(
                    f"{place(task)}: the answer {task.answer[:80]!r} is not a letter. Write it as A, B, C, ..."
                )


def _chosen_letter(text: str, finished: bool = True) -> str | None:
    marked = marked_answer(text, finished=finished)
    text = _MARKUP.sub("", text if marked is None else marked).strip()
    if alone := _ALONE.fullmatch(text):
        return alone[1].upper()
    if statements := list(_STATEMENT.finditer(text)):
        return None if statements[-1]["hedge"] else statements[-1]["letter"].upper()
    # "B) Paris" is a choice. A list of the options is not, and a cut-off text may be the start of one.
    labels = _LABEL.findall(text)
    return labels[0] if len(labels) == 1 and (finished or marked) else None
