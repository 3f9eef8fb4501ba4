"""Finds whole mathematical expressions in prose, so that no part of one is taken for the answer."""

import re
import unicodedata
from fractions import Fraction

from treadle.rewards.answers import last_marked, last_statement
from treadle.rewards.quantities import FRACTION_WORD, KNOWN_UNIT, PER_UNIT, PRODUCT, SCALE

LONGEST_LINE = 20_000
"""Of a longer line, only the end is read."""

_MAYBE = r"(?: (?:maybe|perhaps|possibly|is it|else|about))?"
_BRACKETED = r"\(((?:[^()]|\([^()]*\))*)\)"
_RADICAND = rf" ?(?:{_BRACKETED}|\{{([^{{}}]*)\}}|([\d.]*\d|[a-z]\b))"
_GREEK = ("alpha", "beta", "gamma", "delta", "theta", "phi", "rho", "sigma", "omega")
_SPELLINGS = [
    (re.compile(pattern), spelling)
    for pattern, spelling in (
        (r"<<[^<>\n]{0,80}>>", ""),  # GSM8K's calculator.
        (r"(?<![\w)}])<(-?\$?\d+(?:,\d{3})*(?:[./]\d+)?)>(?![\w(\\])", r" \1 "),  # As in "Answer: <number>".
        (r"</?[a-z_]{1,20}>|<\|\w{1,30}\|>|\\therefore\b|\b(?:US|AU|CA|HK|NZ)(?=\\?\$)", " "),
        (r" ?[-=]{1,2}> ", ": "),
        (r"\\(?:mathrm|text)\{([ie])\}|\\mathbf\{([a-z])\}", r" \1\2 "),  # These are no units.
        (r"!(?=\$|\\[)\]])", "!{}"),  # In a formula it is no exclamation.
        (r"\\?[$€£¥₹]|(?<!\\)\\[!()\[\]]|(?<=\d),\\!|\\(?:left|right|displaystyle)\b|`|\\?\"", ""),
        (r"(?<=[\w)])\*\*(?=[\d(])(?![^*\n]*+\*\*(?!\w))", "^"),
        (r"\*\*|(?<!\w)__|__(?!\w)", ""),
        (r"(?<!\S)\*(?=\S)([^*\n]+)(?<=\S)\*(?![\w(])", r"\1"),
        (r"\{,\}", ","),
        (r"(?<!\\)\\[,;: ]|\\q?quad\b|[~\u00a0\u2009\u202f\t]", " "),
        (r"[\u2212\u2013\uff0d]", "-"),
        (r"[\u00d7\u00b7\u22c5]|(?<=\d) ?[xX] ?(?=10 ?\^)|(?<=\d) x (?=\d)", r" \\times "),
        ("÷", "/"),
        ("π|(?<![A-Za-z\\\\])pi\\b", r"\\pi "),
        ("∞", r"\\infty "),
        ("±", r"\\pm "),
        ("≈", r"\\approx "),
        ("\N{UNION}", r"\\cup "),
        ("∩", r"\\cap "),
        *((unicodedata.lookup(f"GREEK SMALL LETTER {name}"), rf"\\{name} ") for name in _GREEK),
        (r"(?<=\d) ?万", r" \\times 10^{4}"),
        (r"(?<=\d) ?亿", r" \\times 10^{8}"),
        (rf"(?:√|\b(?:square root|sqrt) of |(?<![A-Za-z\\])sqrt){_RADICAND}", r"\\sqrt{\1\2\3}"),
        (rf"(?:∛|\bcube root of |(?<![A-Za-z\\])cbrt){_RADICAND}", r"\\sqrt[3]{\1\2\3}"),
        (r"(?<![A-Za-z\\])((?:arc)?(?:sin|cos|tan)|ln|log|exp)(?=\()", r"\\\1"),
        (rf"(?<=\d)-(?=[a-z]{{3}})(?=(?:{KNOWN_UNIT})\b)", " "),  # "A 5-day trip."
        (r"\^ ?(?:\(([^()]*)\)|(-?\d+(?:\.\d+)?))", r"^{\1\2}"),
        (r"(?<=\d) squared\b", "^{2}"),
        (r"(?<=\d) cubed\b", "^{3}"),
        (r"(?<=\d) factorial\b", "!{}"),
        (r"(?<=\d) to the (?:power(?: of)? (-?\d+)|(\d+)(?:st|nd|rd|th) power)", r"^{\1\2}"),
        (r"(?<=\d) and a half\b", " 1/2"),
        (r"(?<=\d) (?:times|multiplied by) (?=-?\d)", r" \\times "),
        (r"(?<=\d) (?:divided by|over|out of) (?=-?\d)", "/"),
        (r"(?<=\d) plus (?=\d)", " + "),
        (r"(?<=\d) minus (?=\d)", " - "),
        (r"\b(?:[Nn]egative|[Mm]inus) (?=\d)", "-"),
        (r"(?<=\d) ?(?:\\?%|percent\b|\\text\{ ?percent\})", r"\\%"),
        (r"\bOR\b|(?:(?<=\d),|(?<=\d )\() ?(?:maybe|perhaps|possibly)(?= -?\d)", " or"),
        (rf"\b(or|and){_MAYBE}\b", r"\1"),
        (" {2,}", " "),
    )
]
_RAISED = re.compile("[⁻⁺]?[⁰¹²³⁴-⁹]+")
_VULGAR = re.compile("[¼-¾⅐-⅞]")
_REPEATING = re.compile(r"(?<![\d.])(\d{0,50})\.(\d{0,50})\\(?:overline|bar)\{(\d{1,50})\}")
_SCALE = re.compile(rf"\b(?:{SCALE})\b", re.IGNORECASE)

_PIECE = rf"""
    \\(?:text\w*|mathrm|mbox|operatorname|begin|end)\{{[^{{}}]*\}} | \\[a-zA-Z]+ | \\. | \d+(?:\.\d+)* | (?<![\w.])\.\d+
    | [-+*/^_=<>!°:()\[\]{{}}|,&≤≥≠√ ]
    | \b(?:or|and|log|ln|sin|cos|tan|exp|{SCALE})\b | (?<=\d\ )to(?=\ -?\d)
    | (?<=\d\ )(?:mod|modulo|remainder|choose|by|in)(?=\ \d{{1,3}}\.?(?:$|(?<=\.)\ ))
    | (?<=\d\ )(?:{FRACTION_WORD}|{PRODUCT})\b | (?<=\d\ or\ )(?:more|less|fewer)\b | (?<=\d)[';](?=\ ?-?\d+(?:[.;]|$))
    | \b(?:floor|ceil|sqrt|sinh|cosh|tanh)(?=\()
    | (?<=[\d)}}^_{{+*/])[a-zA-Z]+                                 # Letters that touch mathematics.
    | \b[a-zA-Z]{{1,3}}(?=[\d^_(}}]|[+*/]|\ [+*/]\ )
    | (?<![\w'\u2019-])(?![aAI]\ (?:[a-z]{{2}}|\d))[a-zA-Z](?![\w'\u2019]|-[a-z]{{2}})  # A variable, and not a word.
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
_LISTED = re.compile(r"\s*(?:[-*] )?(-?\d[\d,./]*(?<=\d))[ \r]*(?:\n|$)")
_DESCRIBES = re.compile(r"(?:approximately|about|roughly|a|\([A-E]\)) |100\\% [a-z]")
_BOLD = re.compile(r"\*\*([^*]+)\*\*")
_CAME_BEFORE = re.compile(rf"\d ?(?:(?:{KNOWN_UNIT}) (?:and )?|(?:[^\W\d_]+ ){{1,2}}or )$")
_UNIT_AFTER = re.compile(rf"(?<=\d )(?:{KNOWN_UNIT})\b(?:{PER_UNIT})*|(?<=[a-z] )(?:{PER_UNIT})+", re.IGNORECASE)
_ABOUT_THE_WORK = re.compile(
    r"""\b(?:I|We)(?:'ve|[ ]have|[ ]also)?[ ](?:tried|(?:double-)?checked|verified|confirmed|tested|solved|did|used)
    [a-z ]{1,30}\d+[ ](?:[a-z]+[ ])?(?:way|method|approach|time|step|check)e?s?\b
    |\bConfidence[*:]+[ ]?\d[\d./]*%?""",
    re.VERBOSE,
)
_DENIED = re.compile(r"(?:\bnot|n't(?: be)?|\bnever|\b(?:is|be) (?:less|fewer|more|greater) than|\b(?:half|root) of) $")
_SENTENCE_END = re.compile(r"[.?;](?!\S)|$")


def spelled(text: str) -> str:
    """The text with each sign in one spelling, and with no currency, emphasis or formula delimiters."""
    text = _RAISED.sub(lambda raised: f"^{{{unicodedata.normalize('NFKC', raised[0])}}}", text)
    text = _VULGAR.sub(lambda fraction: " " + unicodedata.normalize("NFKC", fraction[0]).replace("\u2044", "/"), text)
    text = _REPEATING.sub(_as_fraction, _SCALE.sub(lambda scale: scale[0].lower(), text))
    for pattern, spelling in _SPELLINGS:
        text = pattern.sub(spelling, text)
    return text.strip()


def _as_fraction(decimal: re.Match[str]) -> str:
    whole, once, again = decimal.groups()
    value = (int(whole + once or 0) + Fraction(int(again), 10 ** len(again) - 1)) / 10 ** len(once)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def final_answer(text: str, *, finished: bool = True, strict: bool = False) -> str | None:
    """The whole of the last answer that the text gives."""
    marked = last_marked(text, finished=finished)
    free = finished and not strict
    if free:
        after = text[marked.end :] if marked else text
        if stated := _stated(after, after_mark=marked is not None):
            return stated
    if marked is None:
        return _last_expression(text) if free else None
    if marked.is_box:
        said = last_statement(marked.text)
        return spelled(said[0].lstrip(" }") if said and said[0].lstrip().startswith("}") else marked.text)
    return _stated(marked.text) or _stated(f"Answer: {marked.text}") or _last_expression(marked.text)


def _stated(text: str, after_mark: bool = False) -> str | None:
    """The expression, or else the few words, that the last statement of an answer begins with."""
    statement = last_statement(text)
    if statement is None:
        return None
    rest, is_label = statement
    # A displayed formula has its delimiters on lines of their own.
    shown = re.match(r"[\s*]*(?:\\\[(.*?)\\\]|\$\$(.*?)\$\$)", rest, re.DOTALL)
    first, _, later = rest.lstrip(" \t\r\n*_\"'").partition("\n")
    if re.match(r"[ *_]*\r?\n", rest):
        first = first.removeprefix("- ")  # A bullet is no sign.
    second = _LISTED.match(later) if _LISTED.fullmatch(first) else None
    if second:
        first = f"{first.strip()}, {second[1]}"
    line = spelled((" ".join(shown[0].split()) if shown else first)[:LONGEST_LINE])
    if after_mark and _DESCRIBES.match(line):
        return None
    line = re.sub(r"^(?:approximately|about|exactly|equal to|just|simply) ", "", line)
    run = _RUN.match(line)
    value = _trimmed(run[0], exclaims=not is_label) if run else ""
    if run and _HAS_VALUE.search(value):
        is_first_step = re.match(r"1\. [A-Za-z]", line) and re.search(r"(?m)^ *2\. ", later)
        if is_first_step or (re.match(r"[^a-z\d]*\d[^a-z]*=", value) and _goes_on_working(later)):
            return None
        if goes_on := _GOES_ON.match(line, len(run[0].rstrip())):
            return line[: next(_SENTENCE_END.finditer(line, goes_on.end())).start()]
        return _with_unit(value, line, run)
    stressed = [each for each in _BOLD.findall(first[:LONGEST_LINE]) if re.search(r"\d", each)]
    if is_label and not after_mark and len(stressed) == 1 and " or " not in line and not re.search(r"\d", later):
        return _last_expression(stressed[0])
    if not after_mark and re.search(r"\d", _ABOUT_THE_WORK.sub("", first)) and _ABOUT_THE_WORK.search(rest):
        return _last_expression(_ABOUT_THE_WORK.sub("", rest))
    words = line[: next(_SENTENCE_END.finditer(line)).start()]
    return None if after_mark or re.search(r"\d", rest) else words


def _goes_on_working(later: str) -> bool:
    """Whether the lines after a statement work on, or come to a result of their own."""
    goes_on = re.search(r"=|\*\*|(?im:^(?:so|then|thus|therefore|hence|in total)\b)", later)
    return bool(goes_on and re.search(r"\d", later))


def _last_expression(text: str) -> str | None:
    for line in dict.fromkeys(reversed(text.splitlines())):
        line = spelled(line[-LONGEST_LINE:])
        for run in reversed(list(_RUN.finditer(line)) if _HAS_VALUE.search(line) else ()):
            if _HAS_VALUE.search(run[0]):
                return _in_sentence(line, run)
    return spelled(text).removesuffix(".") if len(text) <= LONGEST_LINE else None


def _in_sentence(line: str, run: re.Match[str]) -> str:
    before = line[: run.start()]
    value = run[0]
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
    return f"{value} {unit[0]}" if unit and run[0].endswith(f"{value} ") and value else value


def _trimmed(run: str, *, exclaims: bool) -> str:
    """An expression without its sentence's punctuation, or the brackets of a remark that goes on in words."""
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
        head = run[: opened[0]]
        remark = run[opened[0] + 1 :]
        run = head if has_head else head + remark
    run = run[start:]
    loose = _LOOSE_START.match(run)
    if loose and not run.startswith(">"):
        run = run[loose.end() :]
    end = len(run)
    while loose := _LOOSE_END.search(run, max(end - 3, 0), end):
        end = loose.start()
    run = run[:end]
    unopened = run.count("}") - run.count("{")
    while run.endswith("}") and unopened > 0:
        run = run[:-1].rstrip()
        unopened -= 1
    return run.rstrip("!") if exclaims else run
