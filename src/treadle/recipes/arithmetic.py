"""The `calculator` task: sums that a small model cannot do in its head, and the tool that can."""

import ast
import operator
import random
from fractions import Fraction
from typing import Any

OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}
QUESTIONS = {
    "What is {a} * {b}?": "{a} * {b}",
    "What is {a} + {b}?": "{a} + {b}",
    "What is the product of {a} and {b}?": "{a} * {b}",
    "Take {b} away from {a}.": "{a} - {b}",
    "How much more is {a} than {b}?": "{a} - {b}",
    "A crate holds {a} nails. How many are in {b} crates?": "{a} * {b}",
    "A shop had {a} pens and sold {b}. How many are left?": "{a} - {b}",
    "One farm has {a} hens and another has {b}. How many in all?": "{a} + {b}",
}
TEST_ROWS, WARMUP_ROWS, TRAIN_ROWS = 96, 200, 2000


def calculate(expression: str) -> str:
    """Works out a sum."""
    value = _value(ast.parse(expression.strip(), mode="eval").body)
    return str(value if value.denominator == 1 else float(value))


def _value(node: ast.expr) -> Fraction:
    """The model's text is walked, never run."""
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.BinOp(left, symbol, right) if type(symbol) in OPERATORS:
            return OPERATORS[type(symbol)](_value(left), _value(right))
        case ast.UnaryOp(symbol, operand) if type(symbol) in OPERATORS:
            return OPERATORS[type(symbol)](_value(operand))
    raise ValueError("use only numbers, brackets and + - * /")


def _sums(start: int, count: int) -> list[tuple[str, str]]:
    """Each set takes its own stretch of one list of distinct pairs, so no test numbers are seen in training."""
    codes = random.Random(0).sample(range(500 * 400), TEST_ROWS + WARMUP_ROWS + TRAIN_ROWS)[start : start + count]
    numbers = [{"a": 500 + code // 400, "b": 100 + code % 400} for code in codes]
    forms = list(QUESTIONS.items()) * count
    return [(words.format(**n), symbols.format(**n)) for n, (words, symbols) in zip(numbers, forms, strict=False)]


def _tasks(start: int, count: int) -> list[dict[str, str]]:
    return [{"prompt": question, "answer": calculate(sum)} for question, sum in _sums(start, count)]


def test() -> list[dict[str, str]]:
    return _tasks(0, TEST_ROWS)


def train() -> list[dict[str, str]]:
    return _tasks(TEST_ROWS + WARMUP_ROWS, TRAIN_ROWS)


def demonstrations() -> list[dict[str, Any]]:
    """One row in three calls the tool, and the others just answer. Which way works is for RL to find out."""
    rows = []
    for index, (question, expression) in enumerate(_sums(TEST_ROWS, WARMUP_ROWS)):
        call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
        answer = calculate(expression)
        use = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": answer}]
        between = [] if index % 3 else use
        rows.append(
            {
                "messages": [
                    {"role": "user", "content": question},
                    *between,
                    {"role": "assistant", "content": f"It is {answer}."},
                ]
            }
        )
    return rows
