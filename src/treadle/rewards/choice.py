"""The `choice` reward, for multiple-choice questions."""

import re
from collections.abc import Sequence

from treadle.errors import TreadleError
from treadle.rewards.answers import last_marked, listed_golds
from treadle.rewards.reward import Attempt, Reward, Ungraded, place
from treadle.types import Task

_MARKUP = re.compile(r"\\(?:text|math)[a-z]*|\\[()\[\]]|[*_`${}\"]")
_ALONE = re.compile(r"[(\[]?([A-Za-z])[)\]]?\.?")
_LABEL = re.compile(r"^\(?([A-Z])(?:[).:](?!\S)|\)(?=\\))", re.MULTILINE)
_NOT_A_WORD = r"(?![AI]\ (?!because|since|or\b|and\b|is\b)[a-z]|I['\u2019])"  # The words "A" and "I".
_HEDGE = rf"""[)\]]?(?:,?\ \(?(?:or|and)\ (?:(?:maybe|perhaps|possibly|also|option)\ )*|\ ?[,/&+]\ ?|\ (?=[A-Z]\W*$))
    [(\[]?{_NOT_A_WORD}[A-Z]\b"""
_STATEMENTS = [
    re.compile(pattern, re.VERBOSE | re.MULTILINE)
    for pattern in (
        rf"""(?i:(?:\b(?:answer|option|choice)(?:\ to\ th(?:e|is)\ \w+)?
                    (?:\ (?:is|(?:would|should|must)\ be)(?:\ (?:clearly|therefore|thus|likely))?:?
                      |\ ?[:=]|\ [-\u2013\u2014])
                 |\b(?:I|we)(?:\ would|\ will|'ll|'d)?\ (?:choose|pick|select|go\ with)|答案[是为:\uff1a]+)
             \s*(?:(?:option|choice)\ )?) [(\['\uff08]?
        {_NOT_A_WORD} (?P<letter>[A-Z](?![A-Za-z\d])|[a-z](?=[)\]]|\.?$)) (?P<hedge>{_HEDGE})?""",
        r"""(?P<hedge>\b[A-Z]\)?,?\ (?:or|and|nor)\ (?i:option\ )?)? \(?\b(?P<letter>[A-Z])\)?
        \ is\ (?:the\ )?(?:(?:correct|right|best)(?:\ (?:answer|option|choice|one))?|answer)
        (?=[.!,]|$|\ because|\ since)""",
    )
]
_OTHER_OPTION = re.compile(r"\b(?:or|and)\ \(?[A-Z][).](?!\S)")


class Choice(Reward):
    """1 if the reply settles on the gold letter."""

    async def score(self, attempt: Attempt) -> float:
        gold = _gold_letter(attempt.gold)
        if gold is None:
            raise Ungraded(f"the row's answer {attempt.gold[:80]!r} is not a letter")
        return float(_chosen_letter(attempt.reply, attempt.finished) == gold)

    def check(self, tasks: Sequence[Task]) -> None:
        super().check(tasks)
        for task in tasks:
            if task.answer.strip() and _gold_letter(task.answer) is None:
                raise TreadleError(
                    f"{place(task)}: the answer {task.answer[:80]!r} is not a letter. Write it as A, B, C, ..."
                )


def _gold_letter(answer: str) -> str | None:
    letters = {_chosen_letter(each) for each in listed_golds(answer) or [answer]}
    return letters.pop() if len(letters) == 1 else None


def _chosen_letter(text: str, finished: bool = True) -> str | None:
    """The last choice counts. A box that holds no letter is part of the working."""
    marked = last_marked(text, finished=finished)
    if marked is None:
        return _letter_in(text, finished)
    if stated := _last_stated(_MARKUP.sub("", text[marked.end :])):
        return _settled(stated)
    if letter := _letter_in(marked.text, finished=True):
        return letter
    is_working = marked.is_box and marked.text and not re.search(r"\b[A-Z]\b", _MARKUP.sub("", marked.text))
    return _letter_in(text, finished) if is_working else None


def _letter_in(text: str, finished: bool) -> str | None:
    text = _MARKUP.sub("", text).strip()
    if alone := _ALONE.fullmatch(text):
        return alone[1].upper()
    if stated := _last_stated(text):
        return _settled(stated)
    # "B) Paris" is a choice. A list of the options is not, and a cut-off text may be the start of one.
    labels, last_line = _LABEL.findall(text), _ALONE.fullmatch(text.rpartition("\n")[2].strip())
    if not finished or _OTHER_OPTION.search(text):
        return None
    if last_line and last_line[1].isupper() and len(re.findall(r"(?m)^\W*[A-Z]\W*$", text)) == 1:
        return last_line[1]
    return labels[0] if len(labels) == 1 else None


def _last_stated(text: str) -> re.Match[str] | None:
    return max((found for pattern in _STATEMENTS for found in pattern.finditer(text)), key=re.Match.end, default=None)


def _settled(statement: re.Match[str]) -> str | None:
    line = statement.string[statement.end() :].partition("\n")[0]
    return (
        None
        if statement["hedge"] or _OTHER_OPTION.search(line.partition(". ")[0] + ".")
        else statement["letter"].upper()
    )
