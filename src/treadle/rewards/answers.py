"""Finds the places where a text gives its final answer: a box, a `####` line, an `<answer>` tag or a statement."""

import ast
import contextlib
import re
from dataclasses import dataclass

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*(?P<brace>\{)|\s+(?P<bare>[^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(?P<answer>.*)(?P<newline>\n?)")
_HEADING = re.compile(r"[*_]*(?:\d+[.):][ *_]+)?[^\W\d_]{2}")
_TAG = re.compile(r"<answer>|<\|begin_of_box\|>", re.IGNORECASE)
_TAG_END = re.compile(r"</answer>|<\|end_of_box\|>", re.IGNORECASE)
_SPACING = r"(?:[\s$*]|\\[()\[\], ]|\\q?quad|\\text\{|\})*"
_BETWEEN_BOXES = re.compile(
    rf"{_SPACING}(?P<word>(?:[a-z]+ ){{0,2}}(?:[a-z]*[,;]\s*)?(?:and|or)\b(?: [a-z]+){{0,3}}|[,;]|)"
    rf"{_SPACING}(?:[a-z](?:_\{{?\d\}}?)?\s*=\s*\$?)?"
)
_MOST_BETWEEN = 60
_STATEMENT = re.compile(
    r"""\b(?:final[ _])?answer(?:[*_"']*[ ]?(?P<label>[:=\uff1a]|[-\u2013\u2014](?=[ ]))
    |(?:[ ]to[ ]th(?:e|is)[ ]\w+)?[ ](?:is|are|would[ ]be|should[ ]be|must[ ]be)\b[*_]*:?)
    |答案[是为:\uff1a]+|(?P<heading>^[#*_ ]{0,8}final[ ]answer[*_ ]{0,4}\r?$)""",
    re.IGNORECASE | re.VERBOSE | re.MULTILINE,
)
_ASIDE = re.compile(
    r"""\b(?:wrong|incorrect|other|another|tempting|second[ -]best|next[ ]best)[ ]$
    |(?:n['\u2019]t|\bnot|\bmight|\bmay|\bcould)[ ](?:think|believe|say|assume|mean)(?:[ ]that)?(?:[ ]the)?[ ]$""",
    re.IGNORECASE | re.VERBOSE,
)
_SUPPOSING = re.compile(r"\b(?:if|had|otherwise)\b(?:[^.\n]|\.\d)*$", re.IGNORECASE)
_LEAD = 120


@dataclass(frozen=True)
class Marked:
    """An answer in a box, in a tag or on a `####` line."""

    text: str
    """Empty if it breaks off."""
    end: int
    is_box: bool = False


def last_marked(text: str, *, finished: bool = True) -> Marked | None:
    """The last marked answer in a text.

    Boxes or tags that stand side by side are one answer, since paying the last would pay for a part or a hedge.
    """
    boxes = list(_BOX.finditer(text))
    tags = list(_TAG.finditer(text))
    lines = [line for line in _HASHES.finditer(text) if line["answer"] and not _HEADING.match(line["answer"])]
    last = max([*boxes, *lines, *tags], key=re.Match.start, default=None)
    if last is None:
        return None
    if last.re is _HASHES:
        return Marked(last["answer"].strip() if finished or last["newline"] else "", last.end())
    alike, inside = (boxes, _in_box) if last.re is _BOX else (tags, _in_tag)
    answer, end = inside(text, last, len(text))
    if last.re is _TAG and finished and not _TAG_END.search(text, last.end()):  # A stop string may have taken it.
        answer = text[last.end() :].strip()
    seen = {answer}
    start = last.start()
    for mark in reversed(alike[:-1] if answer else ()):
        earlier, after = inside(text, mark, start)
        between = _BETWEEN_BOXES.fullmatch(text, after, start) if earlier and start - after < _MOST_BETWEEN else None
        if between is None:
            break
        if earlier not in seen:
            separator = " or " if "or" in between["word"].split() else ", "
            answer = f"{earlier}{separator}{answer}"
        seen.add(earlier)
        start = mark.start()
    return Marked(answer, end, is_box=last.re is _BOX)


def marked_answer(text: str, *, finished: bool = True) -> str | None:
    """What the last mark holds: None if there is none, and "" if it breaks off."""
    marked = last_marked(text, finished=finished)
    return marked.text if marked else None


def last_statement(text: str) -> tuple[str, bool] | None:
    """What follows the last "Answer:" or "the answer is", and whether it was the first of those."""
    found = next((each for each in reversed(list(_STATEMENT.finditer(text))) if not is_aside(each)), None)
    return (text[found.end() :], bool(found["label"] or found["heading"])) if found else None


def is_aside(statement: re.Match[str]) -> bool:
    """Whether it gives an answer that the writer does not hold: "if x were 2, the answer would be 5"."""
    lead = statement.string[max(statement.start() - _LEAD, 0) : statement.start()]
    return bool(_ASIDE.search(lead) or ("would be" in statement[0] and _SUPPOSING.search(lead)))


def listed_golds(answer: str) -> list[str]:
    """The texts in a gold answer that is a list of them, as JSON or Python writes one. Any other answer has none."""
    if re.match(r"""\s*\[\s*["']""", answer):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            items = ast.literal_eval(answer.strip())
            return list(items) if all(isinstance(item, str) for item in items) else []
    return []


def _in_tag(text: str, tag: re.Match[str], limit: int) -> tuple[str, int]:
    closer = _TAG_END.search(text, tag.end(), limit)
    return (text[tag.end() : closer.start()].strip(), closer.end()) if closer else ("", limit)


def _in_box(text: str, box: re.Match[str], limit: int) -> tuple[str, int]:
    if box["bare"]:
        return box["bare"].rstrip("."), box.end()
    depth = 1
    for brace in _BRACE.finditer(text, box.end(), limit):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[box.end() : brace.start()].strip(), brace.end()
    return "", limit
