"""Reads what a user's reward function returned."""

import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any, SupportsFloat

from treadle.rewards.reward import Ungraded, Verdict

NOTE_CHARACTERS = 2000
SCORE_KEYS = ("score", "reward", "overall")


def read_result(result: object, score_keys: Sequence[str] = SCORE_KEYS) -> Verdict:
    """A number, or a dict of parts of which one is named as the score."""
    if not isinstance(result, Mapping):
        fault = _fault(result)
        return Verdict(None, fault) if fault else Verdict(float(result))  # type: ignore[arg-type]
    named = [key for key in score_keys if key in result]
    others = {str(key): value for key, value in result.items() if key not in named[:1]}
    details = {key: float(value) for key, value in others.items() if not _fault(value)}
    notes = {key: str(value)[:NOTE_CHARACTERS] for key, value in others.items() if key not in details}
    if not named:
        verdict = Verdict(None, f"returned a dict of {[*others]!r:.200}. Put the number to train on under 'score'")
    else:
        verdict = read_result(result[named[0]])
    if verdict.score is not None and (
        rivals := [key for key in named if details.get(key, verdict.score) != verdict.score]
    ):
        verdict = Verdict(None, f"returned both {named[0]!r} and {rivals[0]!r}. Rename the one that is not to train on")
    return replace(verdict, details=details, notes=notes)


def one_for_each(result: Any, count: int) -> list[Any]:
    if not isinstance(result, Sized) or isinstance(result, str | Mapping) or len(result) != count:
        raise Ungraded(f"returned {result!r:.80}, not a list of one score for each of {count} answers")
    return list(result)  # type: ignore[call-overload]


def _fault(result: object) -> str | None:
    if result is None:
        return "returned None"
    if isinstance(result, str | bytes) or not isinstance(result, SupportsFloat):
        return f"returned {result!r:.80}, which is not a number"
    return None if math.isfinite(result) else f"returned {float(result)}, which is not finite"
