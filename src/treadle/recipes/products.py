"""Two-digit multiplication, which a 1B model gets right only some of the time."""

import itertools
import random

TEST_ROWS = 100


def _rows() -> list[dict[str, str]]:
    pairs = list(itertools.combinations(range(12, 100), 2))
    random.Random(0).shuffle(pairs)
    return [{"prompt": f"What is {a} times {b}? Give only the number.", "answer": str(a * b)} for a, b in pairs]


def train() -> list[dict[str, str]]:
    return _rows()[TEST_ROWS:]


def test() -> list[dict[str, str]]:
    return _rows()[:TEST_ROWS]
