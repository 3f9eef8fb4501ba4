"""Reads a plain number with its unit, and compares two of them exactly."""

import re
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

LONGEST = 10_000  # A Fraction takes quadratic time, so a longer number goes where there is a deadline.

_SCALES = {"dozen": 12, "hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALE = "|".join(_SCALES)
FRACTION_WORD = "halves|thirds|fourths|fifths|sixths|eighths|tenths|hundredths"
_UNITS = """mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, in inch inche,
    ft foot feet, yd yard, mi mile, mg milligram, g gram, kg kilogram, lb pound, oz ounce, ml milliliter millilitre,
    l liter litre, s sec second, min minute, h hr hour, day, week, month, year, dollar usd, cent, am, pm, mph,
    degree, radian rad"""
_UNIT_OF = {name: names[0] for names in map(str.split, _UNITS.split(",")) for name in names}
KNOWN_UNIT = "|".join(f"{name}s?" for name in _UNIT_OF if name != "in")
PER_UNIT = rf"(?: ?/ ?|\b ?(?<![a-z])(?:per|an?) )({KNOWN_UNIT})\b"
PRODUCT = "abcd?|xyz|pqr|uvw"
"""Variables that are written together, and spell no word."""

_DIGITS = r"(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?:[ ]\d{3})+)(?![\d/])|\d+)"
_DECIMAL = rf"(?:{_DIGITS}(?:\.\d+)?|\.\d+)"
_NUMBER = re.compile(
    rf"""(?P<sign>[-+]?)\ ?(?:
        (?:(?P<whole>\d+)(?:\ |(?=\\)))?
        (?:(?P<top>{_DECIMAL})\ ?/\ ?(?P<bottom>\d+)
          |\\[dt]?frac\{{(?P<over>-?\d+)\}}\{{(?P<under>\d+)\}})
      | (?P<decimal>{_DECIMAL})
        (?:[eE](?P<e>[-+]?\d{{1,4}})|\ ?(?:\\times|\\cdot|\*)\ ?10\^\{{(?P<power>[-+]?\d{{1,4}})\}})?
    )(?P<percent>\\%)?(?:\ (?P<scale>{SCALE})s?\b)?""",
    re.VERBOSE,
)
_TEXT = re.compile(r"\\(?:text\w*|mathrm|mathbf|mbox)\{([^{}]*)\}")
_VARIETY = re.compile(r"\^\{([23])\}$|(?:°|\\circ\}?|degrees) ?([CF])")
_NOT_UNITS = re.compile(
    rf"\b(?:{SCALE}|[a-z]+illion|or|and|not|plus|minus|root|squared|cubed|half|halves|thirds?|quarters of|[a-z]+ths"
    rf"|{PRODUCT}|sqrt|sin|cos|tan|log|ln|exp)\b"
)


@dataclass(frozen=True)
class Quantity:
    value: Fraction
    unit: str | None = None
    """Such as `m` or `m/s^2`, if its first word is a known one."""
    percent: bool = False
    digits: Decimal | None = None
    """As written, if that was with a decimal point."""
    variety: str | None = None
    """The unit's power, or the scale of a temperature."""
    words: frozenset[str] = frozenset()
    """What it counts, with no plural endings."""


def without_text_commands(text: str) -> str:
    return " ".join(_TEXT.sub(r" \1 ", text).split())


def read_quantity(text: str) -> Quantity | None:
    """Reads a spelled text such as `-7`, `1,250.00`, `2 1/2`, `7.2e21` or `40 miles per hour`, or gives None."""
    if len(text) > LONGEST:
        return None
    in_words = bool(_TEXT.search(text))
    text = without_text_commands(text).removesuffix(".")
    number = _NUMBER.match(text)
    if number is None:
        return None
    rest = text[number.end() :]
    if not _is_unit(rest, in_words):
        return None
    digits = None
    if number["decimal"]:
        written = Decimal(f"{_bare(number['decimal'])}e{number['e'] or number['power'] or 0}")
        value = Fraction(written)
        digits = written if "." in number["decimal"] else None
    elif bottom := Fraction(Decimal(number["bottom"] or number["under"])):  # Unlike int, it reads any length.
        top = Fraction(Decimal(_bare(number["top"] or number["over"])))
        value = Fraction(Decimal(number["whole"] or 0)) + top / bottom
    else:
        return None
    if number["scale"]:
        value *= _SCALES[number["scale"]]
        digits = None
    words = frozenset(re.sub(r"(?:ie|e)?s$|[ey]$", "", word) for word in re.findall(r"[^\W\d_]{3,}", rest.lower()))
    found = _VARIETY.search(rest)
    variety = (found[1] or found[2]) if found else None
    value = -value if number["sign"] == "-" else value
    return Quantity(value, _unit(rest), bool(number["percent"]), digits, variety, words)


def _unit(rest: str) -> str | None:
    rest = rest.lower().replace(".", "")
    first = re.search("[a-z]+", rest)
    unit = _short(first[0]) if first and first[0] != "in" else None
    if unit is None:
        return None
    unit = "/".join(["mi/h" if unit == "mph" else unit, *(_short(per) or per for per in re.findall(PER_UNIT, rest))])
    return unit + "".join(f"^{power}" for power in re.findall(r"\^\{([23])\}", rest))


def _short(word: str) -> str | None:
    return _UNIT_OF.get(word) or _UNIT_OF.get(word.removesuffix("s"))


def same_quantities(golds: list[Quantity], givens: list[Quantity]) -> bool:
    """Whether two lists agree in any order. A word of the gold answer must stay with its own number."""
    if len(golds) != len(givens):
        return False
    named = {word for gold in golds for word in gold.words}
    pairs = zip(sorted(golds, key=_by_size), sorted(givens, key=_by_size), strict=True)
    if not all(same_quantity(gold, given) for gold, given in pairs):
        return False
    return all(
        any(given.words & named <= gold.words and same_quantity(gold, given) for gold in golds) for given in givens
    )


def _by_size(quantity: Quantity) -> tuple[Fraction, str]:
    return quantity.value, quantity.unit or ""


def same_quantity(gold: Quantity, given: Quantity) -> bool:
    """Whether two agree. A unit may be left out, but not changed, and `25%` equals both a bare 25 and 1/4."""
    if any(a and b and a != b for a, b in ((gold.unit, given.unit), (gold.variety, given.variety))):
        return False
    if _same_number(gold, given):
        return True
    if gold.percent == given.percent:
        return False
    return _same_number(*(_hundredth(each) if each.percent else each for each in (gold, given)))


def _same_number(gold: Quantity, given: Quantity) -> bool:
    if gold.value == given.value:
        return True
    if meant := _behind_float(gold):
        gold = Quantity(meant)
    return gold.value == given.value or _rounds(gold, given) or _rounds(given, gold)


def _rounds(decimal: Quantity, fraction: Quantity) -> bool:
    """Whether a decimal is a fraction, rounded to six digits or more."""
    if decimal.digits is None or fraction.digits is not None or fraction.value.denominator == 1:
        return False
    _, digits, exponent = decimal.digits.as_tuple()
    enough = len(digits) >= 6 or (int(exponent) <= -6 and len(digits) >= 4)
    return enough and int(exponent) < 0 and 2 * abs(decimal.value - fraction.value) <= Fraction(10) ** int(exponent)


def _behind_float(gold: Quantity) -> Fraction | None:
    """The simple fraction that a program meant by 0.3333333333333333 or 0.30000000000000004."""
    if gold.digits is None or len(gold.digits.as_tuple().digits) < 15 or not 1e-3 < abs(gold.value) < 1e6:
        return None
    simple = gold.value.limit_denominator(1000)
    is_float = Decimal(repr(float(gold.digits))) == gold.digits
    return simple if is_float and abs(simple - gold.value) < abs(gold.value) * Fraction(1, 10**15) else None


def _hundredth(each: Quantity) -> Quantity:
    return Quantity(each.value / 100, digits=None if each.digits is None else each.digits.scaleb(-2))


def _bare(number: str) -> str:
    return number.replace(",", "").replace(" ", "")


def _is_unit(rest: str, in_words: bool) -> bool:
    """Letters that touch a number, or one or two alone, are variables unless they are a well-known unit."""
    if not rest:
        return True
    if len(rest) > 80 or not re.fullmatch(r"[^\d]*(?:\^\{[23]\}[^\d]*)*", rest) or _NOT_UNITS.search(rest):
        return False
    words = re.sub(r"\^\{[23]\}|[^\W\d_]+|[ /.'-]", "", rest)
    if re.fullmatch(r"st|nd|rd|th| ?(?:°|\^\{?\\circ\}?) ?[CF]?| (?:[NVJW]|Hz|Pa|\\Omega)|/(?:[a-z]{4,}|day|hr)", rest):
        return True
    first = re.match(r"( ?/?)([^\W\d_]+)", rest)
    if words or first is None or (first[1] != " " and first[1]) or re.search(r"-(?![^\W\d_]{2})", rest):
        return False
    known = first[2].lower() in _UNIT_OF or first[2].lower().removesuffix("s") in _UNIT_OF
    if not first[1]:
        return (known and (len(first[2]) > 1 or rest.startswith("m^"))) or not first[2].isascii()
    return in_words or known or len(first[2]) > 2 or bool(re.match(r" (?:[ap]\.m|\w+ [^\W\d_]{3})", rest))
