"""The child process behind `Worker`.

It writes one JSON line when it is ready, then one for each `[expected, given]` line that it reads.
"""

import json
import logging
import os
import re
import signal
import sys
from collections.abc import Callable


def same_value(expected: str, given: str) -> bool:
    from math_verify import parse, verify

    gold, answer = (parse(rf"$\boxed{{{text}}}$", parsing_timeout=None) for text in (expected, given))
    return verify(gold, answer, timeout_seconds=None)


def pattern_found(expected: str, given: str) -> bool:
    return re.search(expected, given) is not None


def exit_with_parent() -> None:
    """An idle worker sees its input end. A busy one needs a signal, which reaches even `re` and huge powers."""
    parent = os.getppid()
    signal.signal(signal.SIGALRM, lambda *_: None if os.getppid() == parent else os._exit(1))
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)


def serve(check: Callable[[str, str], bool]) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # A library's stray print must not pass for a reply.

    def answer(expected: str, given: str) -> None:
        reply: dict[str, object]
        try:
            reply = {"result": bool(check(expected, given))}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)

    answer("x^2 + 0.5", r"x \cdot x + \frac{1}{2}")  # Pays for imports and warm-up before any deadline runs.
    for line in sys.stdin:
        answer(*json.loads(line))


if __name__ == "__main__":
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that the deadline is left to us.
    exit_with_parent()
    serve({"math": same_value, "regex": pattern_found}[sys.argv[1]])
    os._exit(0)  # A normal exit drops the alarm's handler first, and unloading sympy is slow.
