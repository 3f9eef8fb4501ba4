"""Compares two formulas by value. It runs in the checker's process, and so imports nothing of ours.

math-verify does the reading and the algebra. It takes any two numbers within a millionth of each other for the same,
so numbers are compared again here, exactly.
"""

from dataclasses import replace
from decimal import Decimal
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

DIGITS = 120

_DEFAULT = LatexExtractionConfig()
# Its list of units has single letters, so it would read 5t as 5.
_WITH_LETTERS = replace(_DEFAULT, normalization_config=replace(_DEFAULT.normalization_config, units=False))


def same_value(expected: str, given: str) -> bool:
    gold = _read(expected)
    answer = _read(given)
    if gold is None or answer is None:
        return False
    if all(isinstance(each, sympy.Expr) and each.is_number for each in (gold, answer)) and "%" not in expected + given:
        verdict = _same_number(gold, answer)
        if verdict is not None:
            return verdict
    return verify(gold, answer, timeout_seconds=None) and not _only_near(gold, answer) and not _only_near(answer, gold)


def _read(text: str) -> Any:
    """Never a part of the text, which is what math-verify falls back on."""
    config = _DEFAULT if "\\text" in text or "\\mathrm" in text or _has_word(text) else _WITH_LETTERS
    found = parse(
        rf"$\boxed{{{text}}}$",
        [config],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return _with_real_variables(found[0]) if found else None


def _with_real_variables(formula: Any) -> Any:
    """math-verify makes them complex if an `i` stands alone, and then finds that `2 + 3 i` is not `2 + 3i`."""
    unreal = [each for each in formula.atoms(sympy.Symbol) if each.is_real is False]
    if not unreal:
        return formula
    with sympy.evaluate(False):
        return formula.xreplace({each: sympy.Symbol(each.name, real=True) for each in unreal})


def _has_word(text: str) -> bool:
    last = text.rpartition(" ")[2]
    return " " in text and last.isalpha() and (len(last) > 2 or last in ("cm", "km", "mm", "kg", "ft"))


def _same_number(a: Any, b: Any) -> bool | None:
    """None if either has no finite value."""
    x = _value(a)
    y = _value(b)
    if x is None or y is None:
        return None
    if x.is_Rational and y.is_Rational:
        return bool(x == y) or _rounds(a, b) or _rounds(b, a)
    gap = sympy.N(abs(x - y), DIGITS)
    size = sympy.N(max(abs(sympy.N(x)), abs(sympy.N(y))))
    if size.is_zero or x.is_zero or y.is_zero:  # Nothing is small beside zero, so that needs a proof.
        return bool(sympy.simplify(x - y) == 0)
    return bool(gap <= size * sympy.Float(10) ** (20 - DIGITS)) or _rounds(a, b) or _rounds(b, a)


def _rounds(decimal: Any, exact: Any) -> bool:
    """Whether a decimal is the other value, rounded to six digits or more."""
    floats = decimal.atoms(sympy.Float)
    value = _value(exact)
    if len(floats) != 1 or exact.has(sympy.Float) or value.is_Integer:
        return False
    written = Decimal(str(*floats))
    places = -int(written.normalize().as_tuple().exponent)
    if len(written.normalize().as_tuple().digits) < 6:  # Zeros at the end are lost in reading.
        places = max(places, 6 if abs(written) > 1e-3 else 5 - written.adjusted())
    last_place = abs(_value(decimal) / sympy.Rational(str(written))) * sympy.Rational(10) ** -places if written else 0
    return bool(2 * sympy.N(abs(_value(decimal) - value), DIGITS) <= sympy.N(last_place))


def _value(formula: Any) -> Any:
    """With decimals as the fractions that they spell, and each variable at an arbitrary value of its own."""
    exact = formula.xreplace({each: sympy.Rational(str(each)) for each in formula.atoms(sympy.Float)}).doit()
    points = {each: sympy.Rational(sum(map(ord, str(each).lower())), 101) for each in exact.free_symbols}
    value = exact.subs(points)
    return value if value.is_Rational or (value.is_number and sympy.N(value).is_finite) else None


def _only_near(first: Any, second: Any) -> bool:
    """Whether a term of the first is matched in the second by one that is close to it, and by none that is equal."""
    for term in _terms(first):
        near = [other for other in _terms(second) if abs(sympy.N(_value(term) - _value(other))) < 1e-5]
        if near and not any(_same_number(term, other) for other in near):
            return True
    return False


def _terms(formula: Any) -> list[Any]:
    if isinstance(formula, sympy.MatrixBase):
        return [term for each in formula for term in _terms(each)]
    if isinstance(formula, sympy.Expr):
        return [] if formula.is_Matrix or formula.is_Symbol or _value(formula) is None else [formula]
    return [term for each in getattr(formula, "args", ()) for term in _terms(each)]
