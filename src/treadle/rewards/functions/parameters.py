"""Tells from their names which parameters of a reward function take the completion, the gold answer and the prompt."""

import re
from collections.abc import Collection, Mapping
from inspect import Parameter, Signature
from typing import Literal

from treadle.errors import TreadleError

Meaning = Literal["completion", "answer", "prompt"]

# The first row that has a word of a name decides, so `expected_output` is the gold answer and `model_answer` is not.
_WORDS: tuple[tuple[Meaning, str], ...] = (
    ("answer", "gold golden reference ref expected target label truth true gt correct ideal oracle desired"),
    ("completion", "completion response prediction predicted predict pred reply generation generated candidate"),
    ("completion", "hypothesis guess model"),
    ("prompt", "prompt question problem query instruction"),
    ("answer", "answer ans solution key"),
    ("completion", "output text actual"),  # Last, since `actual` is the gold answer beside `predicted`.
)
_FILLERS = "ground final str string value y"
_KNOWN = {*_FILLERS.split(), *(word for _, words in _WORDS for word in words.split())}
_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_ROWS_OF_OTHER_TRAINERS = {"args", "reward_input", "reward_inputs", "queries"}
"""slime, EasyR1 and OpenRLHF pass objects or batches of their own, under these names."""


def meanings(signature: Signature, options: Collection[str]) -> dict[str, Meaning]:
    """What each parameter takes that is neither a column nor an option. Raises TreadleError rather than guess."""
    free = [p for p in signature.parameters.values() if p.kind not in _VARIADIC and p.name not in options]
    free = [p for p in free if not _is_setting(p)]
    found = _by_name([p.name for p in free], signature)
    first, second, *_ = [*(p.name for p in free if p.kind in _BY_POSITION), "", ""]
    if "completion" not in found.values() and "transcript" not in signature.parameters:
        if not first and takes_more_by_position(signature):
            return found
        if not first or _says_otherwise(first):
            raise _refusal(signature, "has no parameter that is named for one completion")
        found[first] = "completion"
    if (first, second) == ("answer", "actual") and found.get(second) == "completion":
        raise _refusal(signature, "could take the completion as answer or as actual")
    is_nameless = second and len(second.strip("_")) <= 1  # As in `lambda c, a`: there is no name to go against.
    if is_nameless and found.get(first) == "completion" and "answer" not in found.values():
        found[second] = "answer"
    return found


def placed_by_position(found: Mapping[str, Meaning]) -> list[str]:
    """The parameters that have a meaning only because of where they stand."""
    return [name for name in found if _rank(name) is None]


def takes_more_by_position(signature: Signature) -> bool:
    return any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())


def _by_name(names: list[str], signature: Signature) -> dict[str, Meaning]:
    """The meanings that names give. Of several with one meaning the plainest takes it, and the others are columns."""
    ranks = {name: rank for name, rank in zip(names, map(_rank, names), strict=True) if rank is not None}
    found: dict[str, Meaning] = {}
    for meaning in ("completion", "answer", "prompt"):
        own = {name: rank for name, rank in ranks.items() if _WORDS[rank][0] == meaning}
        best = [meaning] if meaning in own else [name for name in own if own[name] == min(own.values())]
        if meaning == "completion" and len(best) > 1:
            raise _refusal(signature, f"could take the completion as {best[0]} or as {best[1]}")
        if best:
            found[best[0]] = meaning
    return found


def _says_otherwise(name: str) -> bool:
    """Whether the name speaks against one completion, as `gold_sql` and `predictions` do."""
    is_gold = not _words(name).isdisjoint(_WORDS[0][1].split())
    return is_gold or name in _ROWS_OF_OTHER_TRAINERS or _rank(name.removesuffix("s")) is not None


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[^A-Z_]+|[A-Z]+", name)}


def _rank(name: str) -> int | None:
    """A name's row of `_WORDS`. A name with any other word in it, such as `target_language`, has none."""
    words = {"completion"} if name == "solution_str" else _words(name)  # That is verl's name for it.
    rows = (rank for rank, (_, own) in enumerate(_WORDS) if words.intersection(own.split()))
    return next(rows, None) if words <= _KNOWN else None


def _is_setting(parameter: Parameter) -> bool:
    """Whether it has a default of its own to keep, as in `target=100`, or is one of a client's."""
    name = parameter.name
    default = parameter.default
    if default is Parameter.empty or name in ("completion", "answer", "prompt"):
        return False
    is_blank = default is None or (isinstance(default, str) and not default)
    return not is_blank or name in ("model", "key")


def _refusal(signature: Signature, fault: str) -> TreadleError:
    return TreadleError(
        f"A function of ({', '.join(signature.parameters)}) cannot take a completion and an answer: it {fault}. "
        "Write it as def score(completion, answer, **row), or call it from such a function."
    )
