"""The `coding` task's rows: a module of two functions, one of them with a bug, and tests of which most are hidden."""

import functools
import itertools
import json
import random
from collections.abc import Callable
from typing import Any, NamedTuple


class Function(NamedTuple):
    name: str
    argument: str
    doc: str
    body: str
    bugs: dict[str, str]
    """Right text, and the wrong text that may replace it. In these, `doc` and `body`, K stands for a small number."""


FUNCTIONS = [
    Function("count_above", "numbers", "How many numbers are greater than K.",
             "return len([n for n in numbers if n > K])", {"n > K": "n >= K", "len(": "sum(", " > ": " < "}),
    Function("sum_multiples", "numbers", "The sum of the numbers that are multiples of K.",
             "total = 0\nfor n in numbers:\n    if n % K == 0:\n        total += n\nreturn total",
             {"total = 0": "total = 1", "+=": "=", "== 0": "!= 0", "n % K": "n // K"}),
    Function("largest", "numbers", "The K largest numbers, largest first.",
             "return sorted(numbers, reverse=True)[:K]", {"True": "False", "[:K]": "[K:]", "[:": "[1:"}),
    Function("cap", "numbers", "The numbers, with those above K lowered to K.",
             "return [min(n, K) for n in numbers]", {"min": "max", "in numbers": "in numbers[1:]"}),
    Function("running_total", "numbers", "The total after each number, starting from K.",
             "total, totals = K, []\nfor n in numbers:\n    total += n\n    totals.append(total)\nreturn totals",
             {"= K,": "= 0,", "+=": "-=", "append(total)": "append(n)", "return totals": "return total"}),
    Function("chunks", "numbers", "The numbers in lists of K. The last list may be shorter.",
             "return [numbers[i : i + K] for i in range(0, len(numbers), K)]",
             {"i + K]": "K]", "range(0": "range(1", "len(numbers), K": "len(numbers)"}),
    Function("long_words", "text", "The words that have at least K letters.",
             "return [word for word in text.split() if len(word) >= K]",
             {">=": ">", "len(word)": "len(text)", "text.split()": "text"}),
    Function("shorten", "text", "The text with each word cut to its first K letters.",
             "return ' '.join(word[:K] for word in text.split())", {"' '": "''", "[:K]": "[-K:]", "[:": "[1:"}),
    Function("last_words", "text", "The last K words, in capitals.",
             "return text.upper().split()[-K:]", {"upper": "lower", "[-K:]": "[:K]", ".split()": ""}),
    Function("pages", "lines", "How many pages the lines need, at K lines a page.",
             "return (lines + K - 1) // K", {" - 1": "", "//": "%", "lines + K - 1": "lines"}),
    Function("triangle", "n", "K times the sum of 1 to n, n included.",
             "return K * sum(range(1, n + 1))", {"n + 1": "n", "range(1": "range(2", " * ": " + "}),
]  # fmt: skip
MODULES = ["helpers", "utils", "toolbox", "common", "basics", "routines"]
WORDS = ["a", "to", "sun", "rain", "cloud", "winter", "morning", "mountain", "of", "red", "lake", "river"]
INPUTS: dict[str, Callable[[random.Random], Any]] = {
    "numbers": lambda generator: [generator.randint(0, 12) for _ in range(generator.randint(3, 8))],
    "text": lambda generator: " ".join(generator.choices(WORDS, k=generator.randint(4, 9))),
    "lines": lambda generator: generator.randint(0, 200),
    "n": lambda generator: generator.randint(0, 200),
}
PROMPT = "`python test_{module}.py` fails, because `{name}` in {module}.py has a bug. Mend it, then submit."
TEST_ROWS, TRAIN_ROWS, HIDDEN_CASES = 16, 400, 12


def _source(function: Function, k: int, wrong: str | None = None) -> str:
    body = function.body.replace(wrong, function.bugs[wrong], 1) if wrong else function.body
    lines = [f"def {function.name}({function.argument}):", f'"""{function.doc}"""', *body.splitlines()]
    return "\n    ".join(lines).replace("K", str(k)) + "\n"


def _compiled(source: str, name: str) -> Callable[[Any], Any]:
    """Only for the functions above. What a model wrote runs in a sandbox."""
    namespace: dict[str, Any] = {}
    exec(source, namespace)
    function: Callable[[Any], Any] = namespace[name]
    return function


def _row(broken: Function, k: int, wrong: str, generator: random.Random) -> dict[str, Any] | None:
    """None if the tests that were drawn would miss the bug."""
    sound = generator.choice([function for function in FUNCTIONS if function is not broken])
    module, sound_k = generator.choice(MODULES), generator.randint(2, 7)
    step = generator.choice([1, -1])
    solution, buggy = ("\n\n".join([_source(broken, k, bug), _source(sound, sound_k)][::step]) for bug in (None, wrong))
    cases, failing = [], []
    for function in (broken, sound):
        right, given = _compiled(solution, function.name), _compiled(buggy, function.name)
        for value in {repr(v): v for v in (INPUTS[function.argument](generator) for _ in range(HIDDEN_CASES))}.values():
            cases.append([function.name, value, right(value)])
            if given(value) != right(value):
                failing.append(cases[-1])
    if len(failing) < 3:
        return None
    shown = [failing[0], cases[-1]]
    checks = "".join(f"assert {name}({value!r}) == {expected!r}\n" for name, value, expected in shown)
    tests = f"from {module} import {broken.name}, {sound.name}\n\n{checks}print('ok')\n"
    return {
        "prompt": PROMPT.format(module=module, name=broken.name),
        "answer": solution,
        "module": f"{module}.py",
        "files": json.dumps({f"{module}.py": buggy, f"test_{module}.py": tests}),
        "cases": json.dumps(cases),
    }


@functools.cache
def _rows() -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """No buggy function of the test rows is seen in training."""
    generator = random.Random(0)
    bugs = [(function, k, wrong) for function in FUNCTIONS for k in range(2, 8) for wrong in function.bugs]
    generator.shuffle(bugs)

    def draw(choices: list[tuple[Function, int, str]], count: int) -> list[dict[str, Any]]:
        rows = (_row(*bug, generator) for bug in itertools.cycle(choices))
        return list(itertools.islice(filter(None, rows), count))

    return draw(bugs[TEST_ROWS:], TRAIN_ROWS), draw(bugs[:TEST_ROWS], TEST_ROWS)


def train() -> list[dict[str, Any]]:
    return _rows()[0]


def test() -> list[dict[str, Any]]:
    return _rows()[1]
