"""Tells a letter that stands for an unknown from one that names a value or a unit."""

import re

from treadle.rewards.quantities import KNOWN_UNIT, PRODUCT, without_text_commands

_NO_UNKNOWNS = re.compile(
    rf"\\(?:text\w*|mathrm|mbox|operatorname)\{{[^{{}}]*\}}|(?<=\d )(?:{KNOWN_UNIT})\b"
    r"|(?<=\d)(?:[cmk]m|kg|st|nd|rd|th)\b"
)
_BINDS = re.compile(r"\\(?:lim|int|sum|prod|max|min)(?![a-z])|\\frac\{d|\bd[a-z]/d[a-z]\b")
_NAME = re.compile(r"(?:m?\\[A-Za-z]+ ?)?[A-Za-z]*(?:'|_\w|_\{[^{}]*\}|\^\{-1\}(?=\())*(?:\([^()]*\)|\[[^\[\]]*\])?")
_UNKNOWN = re.compile(
    rf"(?<![\\A-Za-z])(?:(?![ei]\b|of\b|is\b|to\b|in\b)[A-Za-z]{{1,2}}|{PRODUCT})(?![A-Za-z])"
    r"|\\(?:alpha|beta|gamma|theta|phi|lambda)\b"
)
_FUNCTION = re.compile(r"\\(?:sqrt|sin|cos|tan|log|ln|exp)(?![a-z])")
_OPERATION = re.compile(r"[-+*/^]|\\(?:times|cdot|div|[dt]?frac)|\d(?:[A-Za-z(]| ?\\| [a-z]\b)|\|[a-z]\||\)\(")


def is_in_unknowns(side: str) -> bool:
    """Whether the side of an equation is like `2x + 3y`, and neither a name like `f(3)` nor a sum like `2 + 3`."""
    side = _NO_UNKNOWNS.sub("", side).strip()
    if not _UNKNOWN.search(side) or _BINDS.search(side):
        return False
    if _FUNCTION.search(side) or re.fullmatch(r"[abcxyz]{2,3}|[a-z]\([a-z] ?[-+].*\)", side):
        return True
    return not _NAME.fullmatch(side) and bool(_OPERATION.search(side))


def may_be_no_unit(letter: str, question: str, reply: str) -> bool:
    """Whether the `m` of `12m` may be a variable, or mean a million."""
    question = without_text_commands(question)
    reply = without_text_commands(reply)
    alone = rf"(?<![\w\\'\u2019./])(?<!\d )(?<!\d\\[, ]){letter}(?![A-Za-z])"
    money = rf"[$€£][\d,.]+{letter}\b(?!\$)"
    in_algebra = rf"\d{letter} ?[-+*=<>)]|[-+*=] ?\d+{letter}\b"
    return bool(re.search(f"{alone}|{money}", f"{question}\n{reply}") or re.search(in_algebra, question))
