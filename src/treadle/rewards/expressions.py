"""Finds whole mathematical expressions in prose, so that no part of one is taken for the answer."""

import re
import unicodedata

from treadle.rewards.answers import last_marked, last_statement
from treadle.rewards.quantities import KNOWN_UNIT, SCALE

LONGEST_LINE = 20_000
"""Of a longer line, only the end is read."""

_MAYBE = r"(?: (?:maybe|perhaps|possibly|is it))?"
_SPELLINGS = [
    (re.compile(pattern), spelling)
    for pattern, spelling in (
        (r"<<[^<>\n]{0,80}>>", ""),  # GSM8K's calculator.
        (r"!(?=\$|\\[)\]])", "!{}"),  # In a formula it is no exclamation.
        (r"\\?[$€£¥₹]|(?<!\\)\\[!()\[\]]|(?<=\d),\\!|\\(?:left|right|displaystyle)\b|`|\\?\"", ""),
        (r"(?<=[\w)])\*\*(?=[\d(])(?![^*\n]*\*\*(?!\w))", "^"),
        (r"\*\*|(?<!\w)__|__(?!\w)", ""),
        (r"(?<!\S)\*(?=\S)([^*\n]+)(?<=\S)\*(?![\w(])", r"\1"),
        (r"\{,\}", ","),
        (r"(?<!\\)\\[,;: ]|\\q?quad\b|[~\u00a0\u2009\u202f\t]", " "),
        (r"[\u2212\u2013]", "-"),
        (r"[\u00d7\u00b7\u22c5]|(?<=\d) ?x ?(?=10 ?\^)|(?<=\d) x (?=\d)", r" \\times "),
        ("÷", "/"),
        ("π|(?<![A-Za-z\\\\])pi\\b", r"\\pi "),
        ("∞", r"\\infty "),
        ("±", r"\\pm "),
        ("≈", r"\\approx "),
        (
            r"(?:√|\b(?:square root|sqrt) of |(?<![A-Za-z\\])sqrt) ?(?:\(([^()]*)\)|\{([^{}]*)\}|([\d.]*\d|[a-z]\b))",
            r"\\sqrt{\1\2\3}",
        ),
        (r"\^ ?(?:\(([^()]*)\)|(-?\d+(?:\.\d+)?))", r"^{\1\2}"),
        (r"(?<=\d) squared\b", "^{2}"),
        (r"(?<=\d) cubed\b", "^{3}"),
        (r"(?<=\d) factorial\b", "!{}"),
        (r"(?<=\d) to the power(?: of)? (-?\d+)", r"^{\1}"),
        (r"(?<=\d) and a half\b", " 1/2"),
        (r"(?<=\d) (?:times|multiplied by) (?=-?\d)", r" \\times "),
        (r"(?<=\d) (?:divided by|over) (?=-?\d)", "/"),
        (r"(?<=\d) plus (?=\d)", " + "),
        (r"(?<=\d) minus (?=\d)", " - "),
        (r"\b(?:[Nn]egative|[Mm]inus) (?=\d)", "-"),
        (r"(?<=\d) ?(?:\\?%|percent\b|\\text\{ ?percent\})", r"\\%"),
        (rf"\b(or|and){_MAYBE}\b", r"\1"),
        (" {2,}", " "),
    )
]
_RAISED = re.compile("[⁻⁺]?[⁰¹²³⁴-⁹]+")
_VULGAR = re.compile("[¼-¾⅐-⅞]")

_PIECE = rf"""
    \\(?:text\w*|mathrm|mbox|operatorname|begin|end)\{{[^{{}}]*\}} | \\[a-zA-Z]+ | \\. | \d+(?:\.\d+)* | (?<![\w.])\.\d+
    | [-+*/^_=<>!°:()\[\]{{}}|,&≤≥≠√ ]
    | \b(?:or|and|log|ln|sin|cos|tan|exp|{SCALE})\b | (?<=\d\ )to(?=\ -?\d)
    | (?<=[\d)}}^_{{+*/])[a-zA-Z]+                                 # Letters that touch mathematics.
    | \b[a-zA-Z]{{1,3}}(?=[\d^_(}}]|[+*/]|\ [+*/]\ )
    | (?<![\w'\u2019-])(?![aAI]\ [a-z]{{2}})[a-zA-Z](?![\w'\u2019]|-[a-z]{{2}})  # A variable, and not a word.
    | (?<=-)[a-zA-Z]\b
"""
_RUN = re.compile(f"(?:{_PIECE})+", re.VERBOSE)
_HAS_VALUE = re.compile(r"\d|\\(?!text|math|begin|end)[a-zA-Z]")
_LOOSE_START = re.compile(r"(?:[ ,:=)\]}!>_]|\\approx|(?:or|and)\b|\* )+")
_LOOSE_END = re.compile(r"(?:[ ,:(\[{<*_]|\b(?:or|and|a|I)(?=[ ,]|$)|(?<= )[-=])$")
_UNIT_WORDS = r"[^\W\d_]+(?:[ /][^\W\d_]+){0,2}"
# After a number and its unit, more of the same answer: "2 hours 30 minutes", "5 apples or 6".
_GOES_ON = re.compile(
    rf" ?(?:(?:{KNOWN_UNIT})\b,? |(?:{_UNIT_WORDS})?[.?] Or(?: maybe| perhaps)? "
    rf"|{_UNIT_WORDS}(?:,? \(?(?:or|and|to|plus)|,) )(?=-?\d|\\)"
)
_CAME_BEFORE = re.compile(rf"\d ?(?:(?:{KNOWN_UNIT}) (?:and )?|(?:[^\W\d_]+ ){{1,2}}or )$")
_UNIT_AFTER = re.compile(rf"(?:{KNOWN_UNIT})\b", re.IGNORECASE)
_DENIED = re.compile(r"(?:\bnot|n't(?: be)?|\bnever) $")
_SENTENCE_END = re.compile(r"[.?;](?!\S)|$")


def spelled(text: str) -> str:
    """The text with each sign in one spelling, and with no currency, emphasis or formula delimiters."""
    text = _RAISED.sub(lambda raised: f"^{{{unicodedata.normalize('NFKC', raised[0])}}}", text)
    text = _VULGAR.sub(lambda fraction: " " + unicodedata.normalize("NFKC", fraction[0]).replace("\u2044", "/"), text)
    for pattern, spelling in _SPELLINGS:
        text = pattern.sub(spelling, text)
    return text.strip()


def final_answer(text: str, *, finished: bool = True, strict: bool = False) -> str | None:
    """The whole of the last answer that the text gives."""
    marked = last_marked(text, finished=finished)
    free = finished and not strict
    if free and (stated := _stated(text[marked.end if marked else 0 :], after_mark=marked is not None)):
        return stated
    if marked is None:
        return _last_expression(text) if free else None
    if marked.is_box:
        return spelled(marked.text)
    return _stated(marked.text) or _stated(f"Answer: {marked.text}") or _last_expression(marked.text)


def _stated(text: str, after_mark: bool = False) -> str | None:
    """The expression, or else the few words, that the last statement of an answer begins with."""
    if (statement := last_statement(text)) is None:
        return None
    rest, is_label = statement
    # A displayed formula has its delimiters on lines of their own.
    shown = re.match(r"[\s*]*(?:\\\[(.*?)\\\]|\$\$(.*?)\$\$)", rest, re.DOTALL)
    first, _, later = rest.lstrip(" \t\r\n*_\"'").partition("\n")
    line = spelled((" ".join(shown[0].split()) if shown else first)[:LONGEST_LINE])
    line = re.sub(r"^(?:approximately|about|exactly|equal to|just|simply) ", "", line)
    run = _RUN.match(line)
    value = _trimmed(run[0], exclaims=not is_label) if run else ""
    if run and _HAS_VALUE.search(value):
        is_working = re.match(r"\d\. [A-Za-z]", line) or re.match(r"[^a-z]*\d[^a-z]*=", value)
        if is_working and re.search(r"\d", later):
            return None
        goes_on = _GOES_ON.match(line, len(run[0].rstrip()))
        return (
            line[: next(_SENTENCE_END.finditer(line, goes_on.end())).start()]
            if goes_on
            else _with_unit(value, line, run)
        )
    words = line[: next(_SENTENCE_END.finditer(line)).start()]
    return None if after_mark or re.search(r"\d", rest) else words


def _last_expression(text: str) -> str | None:
    for line in reversed(text.splitlines()):
        line = spelled(line[-LONGEST_LINE:])
        for run in reversed(list(_RUN.finditer(line)) if _HAS_VALUE.search(line) else ()):
            if _HAS_VALUE.search(run[0]):
                return _in_sentence(line, run)
    return spelled(text).removesuffix(".") if len(text) <= LONGEST_LINE else None


def _in_sentence(line: str, run: re.Match[str]) -> str:
    before, value = line[: run.start()], run[0]
    first_value = next(_HAS_VALUE.finditer(value)).start()
    lead = (before + value[:first_value])[-80:]
    if _DENIED.search(lead):
        return ""
    if earlier := _CAME_BEFORE.search(lead):
        return earlier[0] + line[run.start() + first_value :].rstrip(".")
    labelled = [part for part in re.split(r"(?<=\S): ", value) if _HAS_VALUE.search(part)]
    value = labelled[-1] if before else labelled[-1].removeprefix("- ")  # A bullet is no sign.
    if before[-1:].isalpha() and value.startswith("-"):  # Nor is a hyphen.
        value = value[1:]
    value = _trimmed(value, exclaims=True)
    if line[run.end() : run.end() + 1].isalpha() and re.fullmatch(r"[\d.]+, [\d.,]+", value):
        return value.rpartition(" ")[2]  # "After day 3, 18 remain."
    pages = re.fullmatch(r"(\d{1,9})-(\d{1,9})", value)
    return pages[2] if pages and before and int(pages[1]) < int(pages[2]) else _with_unit(value, line, run)


def _with_unit(value: str, line: str, run: re.Match[str]) -> str:
    unit = _UNIT_AFTER.match(line, run.end())
    return f"{value} {unit[0]}" if unit and run[0].endswith(f"{value} ") and value[-1:].isdigit() else value


def _trimmed(run: str, *, exclaims: bool) -> str:
    """Without the sentence's own punctuation, and without the brackets of a remark that goes on in words."""
    opened: list[int] = []
    start = 0
    for bracket in re.finditer(r"[(\[]|[)\]]", run):
        if bracket[0] in "([":
            opened.append(bracket.start())
        elif opened:
            opened.pop()
        elif _HAS_VALUE.search(run, bracket.end()):
            start = bracket.end()
        else:
            run = run[: bracket.start()]
            break
    if opened:
        has_head = _HAS_VALUE.search(run, start, opened[0]) and not run[opened[0] :].startswith("(or ")
        start, run = (start, run[: opened[0]]) if has_head else (start, run[: opened[0]] + run[opened[0] + 1 :])
    run = run[start:]
    run = run[loose.end() :] if (loose := _LOOSE_START.match(run)) and not run.startswith(">") else run
    while loose := _LOOSE_END.search(run, max(len(run) - 3, 0)):
        run = run[: loose.start()]
    while run.endswith("}") and run.count("}") > run.count("{"):
        run = run[:-1].rstrip()
    return run.rstrip("!") if exclaims else run
