"""Finds the final answer in a text, and reads plain numbers."""

import re
from decimal import Decimal
from fractions import Fraction

_LONGEST_PLAIN = 10_000  # A Fraction takes quadratic time, so a longer number goes where there is a deadline.
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(?P<answer>.*)(?P<newline>\n?)")
_HEADING = re.compile(r"[*_]*(?:\d+[.):][ *_]+)?[^\W\d_]{2}")

_DECORATION = re.compile(r"\\?[$€£¥]|\\[!,()\[\]]|\*\*(?!\d)|(?<!\S)\*\*")
_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
_RATIO = rf"(?P<top>{_DECIMAL})(?:/(?P<bottom>[1-9]\d*)(?![.,]?\d))?"
_UNIT = r" (?!hundred|thousand|[a-z]+illion)[a-z]{3,}"
_PLAIN = re.compile(rf"(?P<sign>[-+]?){_RATIO}(?:{_UNIT})?\.?")
# After a word, digit or bracket, "-" is a hyphen or a subtraction.
_LOOSE = re.compile(rf"(?:(?<![\w)}}])-)?(?:\\[dt]?frac\{{-?\d+\}}\{{\d+\}}|{_RATIO})")


def marked_answer(text: str, *, finished: bool = True) -> str | None:
    """What the last box or `####` line holds: None if there is neither, and "" if it breaks off."""
    lines = [line for line in _HASHES.finditer(text) if line["answer"] and not _HEADING.match(line["answer"])]
    last = max([*_BOX.finditer(text), *lines], key=re.Match.start, default=None)
    if last is None:
        return None
    if last.re is _BOX:
        return _until_closing_brace(text[last.end() :]).strip()
    return last["answer"].strip() if finished or last["newline"] else ""


def final_number(text: str) -> str | None:
    numbers = [match[0] for match in _LOOSE.finditer(_undecorated(text))]
    return numbers[-1] if numbers else None


def plain_number(text: str) -> Fraction | None:
    """The value of a text such as `-7`, `$1,250.00`, `3/4` or `18 eggs`. None for anything harder."""
    match = _PLAIN.fullmatch(_undecorated(text).strip()) if len(text) <= _LONGEST_PLAIN else None
    if match is None:
        return None
    # Decimal, unlike int, reads any number of digits.
    top, bottom = Decimal(match["sign"] + match["top"].replace(",", "")), Decimal(match["bottom"] or 1)
    return Fraction(top) / Fraction(bottom)


def readings(text: str) -> list[Fraction]:
    """The values that a plain number or a percentage may mean: `25%` is 25 or 1/4."""
    bare, signs = re.subn(r"\\?%$", "", text.strip())
    number = plain_number(bare)
    return [] if number is None else [number, number / 100] if signs else [number]


def _undecorated(text: str) -> str:
    return _DECORATION.sub("", text).replace("{,}", ",").replace("\N{MINUS SIGN}", "-")


def _until_closing_brace(text: str) -> str:
    depth = 1
    for brace in _BRACE.finditer(text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[: brace.start()]
    return ""
