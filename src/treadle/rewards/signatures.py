"""Works out what to pass to a user's function, whether it was written for Treadle, TRL or verl."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any, SupportsFloat

from treadle.errors import TreadleError
from treadle.rewards.reward import Attempt, RunFacts, Ungraded, Verdict, refuse_unknown_options
from treadle.types import Task

NOTE_CHARACTERS = 2000
# Loading data turns a column with any of these names into the answer, but a TRL function still asks for it by name.
_ANSWER_COLUMNS = ("answer", "solution", "label", "ground_truth", "output")
_GOLD_NAMES = ("ground_truth", "solution", "gold", "reference", "expected", "target", "label", "truth")
_COMPLETION_NAMES = ("response", "prediction", "reply", "generation", "output")
_PROMPT_NAMES = ("prompt", "question", "problem", "query", "instruction")


class Caller:
    """Calls `function(completion, answer, **row)` with the keywords that it accepts."""

    sees_group = False

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self._function, self._options = function, options
        self._signature = inspect.signature(function)
        parameters = self._signature.parameters.values()
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._keywords = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self._positional = self._bind_positional()
        # An option must be named in the signature: `**row` would swallow a misspelt one.
        refuse_unknown_options(options, self._keywords.keys() - self._supplied(Task("")))

    def missing_columns(self, task: Task) -> list[str]:
        supplied = {*self._supplied(task), *self._options}
        return [name for name in self._keywords if self._requires(name) and name not in supplied]

    def call(self, attempts: Sequence[Attempt], facts: RunFacts, logged: list[Verdict]) -> Any:
        """`logged` has a blank verdict for each attempt, to take what the function logs."""
        offer = self._offer(attempts[0])
        arguments = [offer[name if name in offer and role != "completion" else role] for name, role in self._positional]
        taken = {name for name, _ in self._positional} | {role for _, role in self._positional if role != "prompt"}
        return self._function(*arguments, **self._accepted({k: v for k, v in offer.items() if k not in taken}))

    def unpack(self, result: Any, count: int) -> list[Verdict]:
        return [read_result(result)]

    def _accepted(self, offer: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in {**offer, **self._options}.items() if self._accepts(name)}

    def _accepts(self, name: str) -> bool:
        return self._takes_any or name in self._keywords

    def _requires(self, name: str) -> bool:
        return name in self._keywords and self._keywords[name].default is inspect.Parameter.empty

    def _supplied(self, task: Task) -> set[str]:
        return {*self._offer(Attempt("", task, True, ())), *(name for name, _ in self._positional)}

    def _offer(self, attempt: Attempt) -> dict[str, Any]:
        task = attempt.task
        asked = {"transcript": copy.deepcopy(attempt.transcript)} if "transcript" in self._keywords else {}
        return {**asked, **task.columns, "prompt": task.prompt, "completion": attempt.completion, "answer": task.answer}

    def _bind_positional(self) -> list[tuple[str, str]]:
        """Each parameter that is passed by position, and what it gets unless it is named for something else."""
        parameters = self._signature.parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:2]
        if any(p.kind is p.VAR_POSITIONAL for p in parameters):
            names += ["completion", "answer"][len(names) :]
        free = [name for name in names if name not in self._options]
        if (
            len(free) == 2
            and free[0] == "completion"
            and self._requires(free[1])
            and free[1] in (*_GOLD_NAMES, *_PROMPT_NAMES[1:])
        ):
            return [("completion", "completion"), (free[1], "answer" if free[1] in _GOLD_NAMES else "prompt")]
        if len(names) == 2 and names[0] in _GOLD_NAMES and names[1] in ("completion", *_COMPLETION_NAMES):
            return [(names[0], "answer"), (names[1], "completion")]
        if "completion" in self._keywords or names[:1] == ["transcript"]:
            return [(name, "prompt") for name in names[:1] if name in _PROMPT_NAMES[1:]]
        if (
            len(names) == 2
            and names[0] in _PROMPT_NAMES
            and names[1] not in ("answer", "transcript", "ground_truth", "gold", "reference", "expected", "label")
        ):
            return [(names[0], "prompt"), (names[1], "completion")]
        if not names or names[0] in ("answer", "prompts", "queries", *_PROMPT_NAMES):
            raise TreadleError(
                f"A function of ({', '.join(self._signature.parameters)}) cannot take a completion and an answer. "
                "Write it as def score(completion, answer, **row)."
            )
        second = [(name, "prompt" if name in _PROMPT_NAMES else "answer") for name in names[1:]]
        return [(names[0], "completion"), *(pair for pair in second if pair[0] not in self._options)]


class VerlCaller(Caller):
    """Calls `compute_score(data_source, solution_str, ground_truth, extra_info)`."""

    def call(self, attempts: Sequence[Attempt], facts: RunFacts, logged: list[Verdict]) -> Any:
        return self._function(**self._accepted(self._offer(attempts[0], facts)))

    def _offer(self, attempt: Attempt, facts: RunFacts = RunFacts()) -> dict[str, Any]:  # noqa: B008 (immutable)
        task, turns = attempt.task, len(attempt.turns) + 1
        row = _as_written(task)
        rule = row.get("reward_model")
        source = {"data_source": row.get("data_source", task.source)} if task.source or "data_source" in row else {}
        return source | {
            "solution_str": facts.without_special_tokens(attempt.completion),
            "ground_truth": (rule if isinstance(rule, dict) else row).get("ground_truth", task.answer),
            "extra_info": (row.get("extra_info") or {}) | {"num_turns": turns, "rollout_reward_scores": {}},
        }

    def _bind_positional(self) -> list[tuple[str, str]]:
        return []


class VerlBatchCaller(VerlCaller):
    """The same in the plural, as verl's batch manager calls it."""

    sees_group = True

    def call(self, attempts: Sequence[Attempt], facts: RunFacts, logged: list[Verdict]) -> Any:
        offers = [self._offer(attempt, facts) for attempt in attempts]
        return self._function(**self._accepted({f"{name}s": [each[name] for each in offers] for name in offers[0]}))

    def unpack(self, result: Any, count: int) -> list[Verdict]:
        return [read_result(each) for each in _one_for_each(result, count)]

    def _supplied(self, task: Task) -> set[str]:
        return {f"{name}s" for name in super()._supplied(task)}


class TrlCaller(Caller):
    """Calls `function(completions, **columns)` with a whole group."""

    sees_group = True

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        super().__init__(function, options)
        if self._accepts("trainer_state"):  # Now, since calls on several threads would race to import it.
            from transformers import TrainerState  # noqa: F401

    def call(self, attempts: Sequence[Attempt], facts: RunFacts, logged: list[Verdict]) -> Any:
        if self._requires("completion_ids") and any(each.completion and not each.tokens for each in attempts):
            raise Ungraded("it needs completion_ids, and this answer came without its tokens")

        def log_metric(name: str, value: float) -> None:
            for verdict in logged:
                verdict.details[name] = float(value)

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for verdict, value in zip(logged, values, strict=True):
                verdict.notes[column] = str(value)[:NOTE_CHARACTERS]

        offers = [self._offer(attempt, facts) for attempt in attempts]
        offer: dict[str, Any] = {name: [each.get(name) for each in offers] for name in offers[0]}
        offer |= {"log_metric": log_metric, "log_extra": log_extra}
        if self._accepts("trainer_state"):
            from transformers import TrainerState

            step = max(attempt.version for attempt in attempts)
            offer["trainer_state"] = TrainerState(
                global_step=step, max_steps=facts.steps, epoch=step / facts.steps_in_pass
            )
        return self._function(**self._accepted(offer))

    def unpack(self, result: Any, count: int) -> list[Verdict]:
        """As in TRL, None and NaN say that the reward does not apply to an answer."""
        scores = _one_for_each(result, count)
        return [replace(read_result(each), optional=each is None or bool(each != each)) for each in scores]

    def _supplied(self, task: Task) -> set[str]:
        return {*super()._supplied(task), "log_metric", "log_extra", "trainer_state"}

    def _offer(self, attempt: Attempt, facts: RunFacts = RunFacts()) -> dict[str, Any]:  # noqa: B008 (immutable)
        task, text = attempt.task, facts.without_special_tokens(attempt.completion)
        transcript = copy.deepcopy(attempt.transcript)
        turns = transcript[len(attempt.opening) :]
        as_chat = turns if len(turns) > 1 else [{"role": "assistant", "content": text}]
        asked = {name: task.answer for name in _ANSWER_COLUMNS if task.answer or name == "answer"}
        return {
            **{name: value for name, value in {**asked, "transcripts": transcript}.items() if name in self._keywords},
            **_as_written(task),
            "prompts": copy.deepcopy(prompt := (task.written or {}).get("prompt", task.prompt)),
            "completions": text if isinstance(prompt, str) else as_chat,
            "completion_ids": list(attempt.tokens),
        }

    def _bind_positional(self) -> list[tuple[str, str]]:
        return []


def make_caller(function: Callable[..., Any], options: Mapping[str, Any]) -> Caller:
    if inspect.isclass(function):
        raise TreadleError(f"{function.__name__} is a class. Name a function, or an instance that can be called.")
    try:
        names = inspect.signature(function).parameters.keys()
    except ValueError as error:
        raise TreadleError(f"{error}. Wrap it in def score(completion, answer, **row).") from error
    if "completion" not in names and names & {"completions", "completion_ids", "transcripts"}:
        return TrlCaller(function, options)
    if "solution_strs" in names:
        return VerlBatchCaller(function, options)
    is_verl = {"solution_str", "ground_truth"} <= names and names & {"data_source", "extra_info"}
    return (VerlCaller if is_verl else Caller)(function, options)


def read_result(result: object) -> Verdict:
    """A number, or a dict of parts. Its `score` or `reward` counts if it has one, and otherwise their sum."""
    if not isinstance(result, Mapping):
        fault = _fault(result)
        return Verdict(None, fault) if fault else Verdict(float(result))  # type: ignore[arg-type]
    main = next((key for key in ("score", "reward") if key in result), None)
    others = {str(key): value for key, value in result.items() if key != main}
    details = {key: float(value) for key, value in others.items() if not _fault(value)}
    notes = {key: str(value)[:NOTE_CHARACTERS] for key, value in others.items() if key not in details}
    broken = [value for key, value in others.items() if key in notes and not isinstance(value, str)]
    total = result[main] if main else broken[0] if broken else sum(details.values()) if details else None
    return replace(read_result(total), details=details, notes=notes)


def _fault(result: object) -> str | None:
    if result is None:
        return "returned None"
    if isinstance(result, str | bytes) or not isinstance(result, SupportsFloat):
        return f"returned {result!r:.80}, which is not a number"
    return None if math.isfinite(result) else f"returned {float(result)}, which is not finite"


def _one_for_each(result: Any, count: int) -> list[Any]:
    if not isinstance(result, Sized) or isinstance(result, str | Mapping) or len(result) != count:
        raise Ungraded(f"returned {result!r:.80}, not a list of one score for each of {count} answers")
    return list(result)  # type: ignore[call-overload]


def _as_written(task: Task) -> dict[str, Any]:
    written = task.written if task.written is not None else {"answer": task.answer} if task.answer else {}
    return copy.deepcopy({name: value for name, value in written.items() if name != "prompt"} | task.columns)
