"""The rewards that have a name. A constructor's keywords are the reward's options."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

from pydantic import validate_call

from treadle.errors import TreadleError
from treadle.rewards.answers import final_number, marked_answer, plain_number, readings
from treadle.rewards.reward import Attempt, Reward, place
from treadle.rewards.worker import Worker
from treadle.types import Task


class Math(Reward):
    """1 if the final answer has the gold answer's value."""

    @validate_call
    def __init__(self, timeout: float = 5.0, strict: bool = False) -> None:
        super().__init__(timeout)
        self._strict = strict
        self._worker = Worker("math", timeout)

    async def score(self, attempt: Attempt) -> float:
        gold = self._gold_value(attempt.gold)
        given = marked_answer(attempt.reply, finished=attempt.finished)
        if given is None and attempt.finished and not self._strict:
            given = final_number(attempt.reply)
        if not given:
            return 0.0
        gold_number, given_number = plain_number(gold), plain_number(given)
        if gold_number is not None and given_number is not None:
            return float(self._same_number(gold_number, given_number))
        # math-verify reads a percentage only with some versions of its parser's runtime.
        if ("%" in gold) != ("%" in given) and any(
            self._same_number(a, b) for a in readings(gold) for b in readings(given)
        ):
            return 1.0
        return float(given == gold or await self._worker.score(gold, given))

    def close(self) -> None:
        self._worker.stop()

    @staticmethod
    def _gold_value(answer: str) -> str:
        if marked := marked_answer(answer):
            return marked
        is_prose = "\\" not in answer and re.search(r"\b[A-Za-z]{2,} [a-z]{2,}\b", answer)
        return (is_prose and final_number(answer)) or answer.rpartition("####")[2].strip()

    @staticmethod
    def _same_number(a: Fraction, b: Fraction) -> bool:
        # Six decimals stand for a fraction, as in math-verify. Integers and tiny values must be exact.
        may_round = all(value.denominator > 1 and abs(value) > 1e-3 for value in (a, b))
        return round(a, 6) == round(b, 6) if may_round else a == b


class Exact(Reward):
    """1 if the reply is the gold answer, apart from case, spacing and a final full stop."""

    async def score(self, attempt: Attempt) -> float:
        return float(_normalised(attempt.reply) == _normalised(attempt.gold))


class F1(Reward):
    """The harmonic mean of precision and recall over words."""

    async def score(self, attempt: Attempt) -> float:
        gold, given = self._words(attempt.gold), self._words(attempt.reply)
        return 2 * (gold & given).total() / (gold.total() + given.total())

    @staticmethod
    def _words(text: str) -> Counter[str]:
        text = _normalised(text)
        return Counter(re.findall(r"\w+", text) or [text])


class Regex(Reward):
    """1 if the pattern occurs anywhere in the completion, reasoning included."""

    @validate_call
    def __init__(self, timeout: float = 5.0, pattern: str | None = None) -> None:
        super().__init__(timeout)
        if pattern is not None:
            self._check_pattern(pattern, "The pattern")
        self._pattern = pattern
        self._worker = Worker("regex", timeout)

    async def score(self, attempt: Attempt) -> float:
        pattern = attempt.gold if self._pattern is None else self._pattern
        return await self._worker.score(pattern, attempt.completion)

    def check(self, tasks: Sequence[Task]) -> None:
        if self._pattern is None:
            super().check(tasks)
            for task in tasks:
                self._check_pattern(task.answer, f"{place(task)}: with no `pattern` option, the answer is the pattern;")

    def close(self) -> None:
        self._worker.stop()

    @staticmethod
    def _check_pattern(pattern: str, what: str) -> None:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise TreadleError(f"{what} {pattern!r} is not a valid regular expression: {error}.") from error


def _normalised(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return text.removesuffix(".").rstrip() or text
