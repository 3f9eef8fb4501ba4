"""The child process behind `Worker`.

It writes one JSON line when it is ready, then one for each `[expected, given]` line that it reads.
"""

import functools
import importlib.util
import json
import logging
import os
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

Check = Callable[[str, str], float]

# All that an answer may name where a scorer evaluates it: what sympy's parser writes, and common functions.
MATHEMATICS = frozenset(
    """sympy Integer Float Rational Symbol Function Add Mul Pow E I pi oo Abs abs sqrt exp log ln factorial
    sin cos tan cot sec csc asin acos atan sinh cosh tanh""".split()  # noqa: SIM905
)


def pattern_found(expected: str, given: str) -> bool:
    return re.search(expected, given) is not None


def gym_check() -> Check:
    """Some of reasoning-gym's scorers pass the answer to `eval`. Only literals and mathematics get through."""
    from reasoning_gym import create_dataset

    scoring = False

    def refuse_programs(event: str, arguments: tuple[Any, ...]) -> None:
        if scoring and event == "exec" and (code := arguments[0]).co_filename == "<string>":
            caller = sys._getframe(1).f_globals.get("__name__", "")
            is_formula = MATHEMATICS.issuperset(code.co_names) and CodeType not in map(type, code.co_consts)
            if caller.startswith(("reasoning_gym", "sympy.parsing")) and not is_formula:
                raise ValueError("the answer is a program")

    @functools.cache
    def dataset(name: str, options: str) -> Any:
        return create_dataset(name, **json.loads(options))

    def check(expected: str, given: str) -> float:
        nonlocal scoring
        name, options, index = json.loads(expected)
        tasks = dataset(name, json.dumps(options))
        entry = tasks[index]
        scoring = True
        try:
            return tasks.score_answer(given, entry)
        except Exception:  # Some raise on a malformed answer. Left ungraded, it would never be discouraged.
            tasks.score_answer(entry["answer"], entry)  # If the task's own answer raises too, the scorer is at fault.
            return 0.0
        finally:
            scoring = False

    sys.addaudithook(refuse_programs)
    return check


def math_check() -> Check:
    spec: Any = importlib.util.spec_from_file_location("symbolic", Path(__file__).with_name("symbolic.py"))
    symbolic = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(symbolic)
    # This pays for imports and warm-up before any deadline runs.
    symbolic.same_value("x^2 + 0.5", r"x \cdot x + \frac{1}{2}")
    return symbolic.same_value


def exit_with_parent() -> None:
    """An idle worker sees its input end. A busy one needs a signal, which reaches even `re` and huge powers."""
    parent = os.getppid()
    signal.signal(signal.SIGALRM, lambda *_: None if os.getppid() == parent else os._exit(1))
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)


def serve(start: Callable[[], Check]) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # A library's stray print must not pass for a reply.

    def reply(work: Callable[..., float], *arguments: str) -> bool:
        result: dict[str, object]
        try:
            result = {"result": float(work(*arguments))}
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(result), file=replies, flush=True)
        return "result" in result

    started = functools.cache(start)
    if reply(lambda: callable(started())):
        for line in sys.stdin:
            reply(started(), *json.loads(line))


if __name__ == "__main__":
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that the deadline is left to us.
    exit_with_parent()
    serve({"math": math_check, "regex": lambda: pattern_found, "gym": gym_check}[sys.argv[1]])
    os._exit(0)  # A normal exit drops the alarm's handler first, and unloading sympy is slow.
