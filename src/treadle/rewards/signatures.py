"""Works out what to pass to a user's function, whether written for Treadle or for TRL."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sized
from typing import Any

from treadle.errors import TreadleError
from treadle.rewards.reward import Attempt, Ungraded, refuse_unknown_options
from treadle.types import Task

# Loading data turns a column with any of these names into the answer, but a TRL function still asks for it by name.
_ANSWER_COLUMNS = ("solution", "label", "ground_truth", "output")


class Caller:
    """Calls `function(completion, answer, **row)` with the keywords that it accepts."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._function, self._options = function, options
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._keywords = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self._positional = self._bind_positional()
        # An option must be named in the signature: `**row` would swallow a misspelt one.
        refuse_unknown_options(options, self._keywords.keys() - self._offer(_blank(Task(""))) - self._positional)

    def missing_columns(self, task: Task) -> list[str]:
        supplied = {*self._offer(_blank(task)), *self._options, *self._positional}
        return [name for name in self._keywords if self._requires(name) and name not in supplied]

    def call(self, attempt: Attempt) -> Any:
        keywords = {
            name: value
            for name, value in {**self._offer(attempt), **self._options}.items()
            if (self._takes_any or name in self._keywords) and name not in self._positional
        }
        arguments = (attempt.completion, attempt.task.answer) if self._positional else ()
        return self._function(*arguments, **keywords)

    def unpack(self, result: Any) -> Any:
        return result

    def _requires(self, name: str) -> bool:
        return name in self._keywords and self._keywords[name].default is inspect.Parameter.empty

    def _offer(self, attempt: Attempt) -> dict[str, Any]:
        task = attempt.task
        return {**task.columns, "prompt": task.prompt, "completion": attempt.completion, "answer": task.answer}

    def _bind_positional(self) -> set[str]:
        """The names used up by passing the completion and the answer by position; none if they go by name."""
        first = next(iter(self._keywords), None)
        try:
            if "completion" in self._keywords or first in ("prompt", "answer"):
                self._signature.bind_partial(completion="", answer="")
                return set()
            return {"completion", "answer", *self._signature.bind_partial("", "").arguments}
        except TypeError:
            raise TreadleError(
                f"A function of ({', '.join(self._signature.parameters)}) cannot take a completion and an answer. "
                "Write it as def score(completion, answer, **row)."
            ) from None


class TrlCaller(Caller):
    """Calls `function(completions, **columns)` with a batch of one."""

    def call(self, attempt: Attempt) -> Any:
        if self._requires("completion_ids") and attempt.completion and not attempt.tokens:
            raise Ungraded("it needs completion_ids, and this answer came without its tokens")
        return super().call(attempt)

    def unpack(self, result: Any) -> Any:
        if not isinstance(result, Sized) or isinstance(result, str | Mapping) or len(result) != 1:
            raise Ungraded(f"returned {result!r:.80}, not a list of one score")
        return next(iter(result))  # type: ignore[call-overload]

    def _offer(self, attempt: Attempt) -> dict[str, Any]:
        task, text = attempt.task, attempt.completion
        row = {
            **dict.fromkeys(_ANSWER_COLUMNS if task.answer else (), task.answer),
            **task.columns,
            "answer": task.answer,
            "prompts": task.prompt,
            "completions": text if isinstance(task.prompt, str) else [{"role": "assistant", "content": text}],
            "completion_ids": list(attempt.tokens),
        }
        return {name: [value] for name, value in row.items()} | {"log_extra": _discard, "log_metric": _discard}

    def _bind_positional(self) -> set[str]:
        if self._requires("trainer_state"):
            raise TreadleError("The function needs TRL's trainer_state, which Treadle does not have. Make it optional.")
        return set()


def make_caller(function: Callable[..., Any], options: Mapping[str, Any]) -> Caller:
    if inspect.isclass(function):
        raise TreadleError(f"{function.__name__} is a class. Name a function, or an instance that can be called.")
    try:
        names = inspect.signature(function).parameters.keys()
    except ValueError as error:
        raise TreadleError(f"{error}. Wrap it in def score(completion, answer, **row).") from error
    is_trl = "completion" not in names and names & {"completions", "completion_ids"}
    return (TrlCaller if is_trl else Caller)(function, options)


def _blank(task: Task) -> Attempt:
    return Attempt("", task, finished=True, tokens=())


def _discard(*args: Any, **kwargs: Any) -> None:
    warnings.warn("Treadle does not record what a TRL reward gives to log_metric or log_extra.", stacklevel=1)
