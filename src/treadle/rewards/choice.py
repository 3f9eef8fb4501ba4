"""The `choice` reward, for multiple-choice questions."""

import re
from collections.abc import Sequence

from treadle.errors import TreadleError
from treadle.rewards.answers import is_aside, last_marked, listed_golds
from treadle.rewards.reward import Attempt, Reward, Ungraded, place
from treadle.types import Task

_MARKUP = re.compile(r"\\(?:text|math)[a-z]*|\\[()\[\]]|[*_`${}\"\u201c\u201d\r]")
_SPACE = re.compile(r"(?:\\[ ,;]|\\q?quad\b|[~ \t\u00a0])+")
_ALONE = re.compile(r"(?i:(?:option|choice) )?[(\[]{0,2}([A-Za-z])[)\]]{0,2}\.?")
_LABEL = re.compile(r"^\(?([A-Z])(?:[).:](?!\S)|\)(?=[\\\d-]))", re.MULTILINE)
_NOT_A_WORD = r"(?![AI]\ (?!(?:because|since|or|and|is|as|which)\b)[a-z]|I['\u2019])"  # The words "A" and "I".
_MAYBE = r"(?:maybe|perhaps|possibly)"
_HEDGE = rf"""(?:[)\]]?(?:[,.]?\ \(?(?i:or|(?<!\.\ )and|{_MAYBE})\ (?:(?:{_MAYBE}|also|option)\ )*
        |\ ?[,;/&+|\u3001]\ ?|-)
      |\ (?=[A-Z](?:\ [A-Z])*[^\w\n]*$)|\)\ ?(?=\([A-Z]\))|\)?\ ?\n(?=\(?[A-Z]\)?\ ?$))
    [(\[]?{_NOT_A_WORD}(?:[A-Z]\b(?!\)?\ (?:is|are)\ (?:wrong|incorrect|not)\b)|[a-j](?=\)|\.?$))"""
_STATEMENTS = [
    re.compile(pattern, re.VERBOSE | re.MULTILINE)
    for pattern in (
        rf"""(?i:(?:\b(?:answer|option|choice)(?:\ to\ th(?:e|is)\ \w+)?
                    (?:\ (?:is|(?:would|should|must)\ be)(?:\ (?:clearly|therefore|thus|likely))?:?
                      |'?\ ?[:=]|\ [-\u2013\u2014]|(?<=final\ answer)\ ?$)
                 |\b(?:I|we)(?:\ would|\ will|'ll|'d)?\ (?:choose|pick|select|go\ with)|答案[是为:\uff1a]+|故选)
             \s*+(?:(?:option|choice|letter)\ )?) [(\['<\uff08]{{0,2}}
        {_NOT_A_WORD} (?P<letter>[A-Z](?![A-Za-z\d]|-[a-z]{{2}}|\+\+)|[a-z](?=[)\]]|\.?$)) (?P<hedge>{_HEDGE})?""",
        r"""(?P<hedge>\b[A-Z]\)?,?\ (?:or|and|nor)\ (?i:option\ )?)? \(?\b(?P<letter>[A-Z])\)?
        \ is\ (?:the\ )?(?:(?:correct|right|best)(?:\ (?:answer|option|choice|one))?|answer)
        (?=[.!,]|$|\ because|\ since)""",
    )
]
_OTHER_OPTION = re.compile(r"\b(?:or|and) \(?[A-Z][).](?!\S)|, \(?[A-Z]\) (?!is|are)|^\(?[A-Z][).] \(?[A-Z][).] ?")
_OPTION_OF_LETTERS = re.compile(r"(?<=[A-Z][).]) (?:[Bb]oth )?\(?[A-Z]\)?(?:, \(?[A-Z]\)?)*,? and \(?[A-Z]\b\)?")
"""The text of an option such as "D) Both A and B", which is no hedge."""
_NEXT_OPTION = re.compile(r"[).] .*\n\(?([A-Z])[).] ")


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
    if stated := _last_stated(_plain(text[marked.end :])):
        return _settled(stated)
    inside = _plain(marked.text)
    is_variable = marked.is_box and re.fullmatch("[k-z]", inside)
    if not is_variable and (letter := _letter_in(marked.text, finished=True)):
        return letter
    is_working = marked.is_box and marked.text and not re.search(r"\b[A-Z]\b(?! ?=)", inside)
    return _letter_in(text, finished) if is_working else None


def _plain(text: str) -> str:
    return _OPTION_OF_LETTERS.sub(" these", _SPACE.sub(" ", _MARKUP.sub("", text))).strip()


def _letter_in(text: str, finished: bool) -> str | None:
    text = _plain(text)
    if alone := _ALONE.fullmatch(text):
        return alone[1].upper()
    if stated := _last_stated(text):
        return _settled(stated)
    # "B) Paris" is a choice. A list of the options is not, and a cut-off text may be the start of one.
    labels, lines = _LABEL.findall(text), text.split("\n")
    if not finished or _OTHER_OPTION.search(text):
        return None
    if sum(bool(re.fullmatch(r"\W*[A-Z]\W*", line)) for line in lines) == 1:
        for line in (lines[-1], *(() if labels else lines[:1])):
            if (alone := _ALONE.fullmatch(line.strip())) and alone[1].isupper():
                return alone[1]
    return labels[0] if len(labels) == 1 else None


def _last_stated(text: str) -> re.Match[str] | None:
    found = sorted((each for pattern in _STATEMENTS for each in pattern.finditer(text)), key=re.Match.end)
    held = (each for each in reversed(found) if not is_aside(each) and " nor " not in each[0])
    return next(held, None)


def _settled(statement: re.Match[str]) -> str | None:
    rest, letter = statement.string[statement.end() :], statement["letter"].upper()
    following = _NEXT_OPTION.match(rest)
    lists_options = letter == "A" and following and following[1] == "B"
    sentence = rest.partition("\n")[0].partition(". ")[0]
    return None if statement["hedge"] or lists_options or _OTHER_OPTION.search(f"{sentence}.") else letter
