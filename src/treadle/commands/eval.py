"""`treadle eval`."""

import asyncio
from contextlib import closing
from pathlib import Path
from typing import Any

from treadle.config.flags import EVALUATING, Overrides, parse_overrides, toml_or_text
from treadle.errors import TreadleError
from treadle.monitor.terminal import print_lines, say


def evaluate(
    target: str,
    /,
    *overrides: Overrides,
    data: list[str] | None = None,
    reward: str | None = None,
    samples: int | None = None,
    temperature: float | None = None,
    max_tokens: int | None = None,
    step: int | None = None,
    answers: Path | None = None,
) -> None:
    """Score a model, a run or an export, and print the metrics as one JSON object.

    Parameters
    ----------
    target
        A hub id, a model folder, a run folder or an export. A run brings its own sets and settings.
    overrides
        Any config key as a flag, such as `--device cpu` or `--eval.top-p 0.95`.
    data
        A set to score, as SOURCE or NAME=SOURCE. Repeat it for several.
    reward
        A reward's name, `file.py:function` or a TOML table.
    samples
        Answers for each prompt. Above 1, pass@k is reported too.
    temperature
        The default is 0 for one sample.
    max_tokens
        The longest answer.
    step
        Which of a run's checkpoints to score. 0 is the untrained model.
    answers
        Also write every answer to this file, as JSON lines.
    """
    from treadle.config.loading import load_config
    from treadle.loop.callbacks.display import describe_evaluation
    from treadle.run.evaluation import evaluate
    from treadle.run.inputs import load_inputs
    from treadle.run.targets import find_target

    found = find_target(target, step)
    grader = toml_or_text(reward) if reward and reward.startswith("{") else reward
    flags = {"reward": grader, "eval.reward": grader, "eval.samples": samples, "eval.temperature": temperature}
    flags |= {"eval.max_tokens": max_tokens, "data.eval": _named_sets(data) if data else None}
    given = {key: value for key, value in flags.items() if value is not None} | parse_overrides(overrides, EVALUATING)
    config = load_config({"data": {"train": ""}, **found.settings}, given)
    if not config.data.eval:
        raise TreadleError("There is nothing to score. Name a set with --data FILE.")
    if answers:
        answers.touch()  # A bad path should fail before the sampling, not after it.
    with load_inputs(config, training=False) as inputs, closing(found.sampler(config, inputs.chat)) as sampler:
        evaluation = asyncio.run(evaluate(config, inputs.eval_sets, inputs.eval_environment, sampler))
    say(describe_evaluation(evaluation.metrics()))
    print_lines([evaluation.metrics()])
    if answers:
        answers.write_text(evaluation.json_lines())
    if all(episode.unusable for results in evaluation.sets.values() for _, group in results for episode in group):
        raise TreadleError("No answer could be graded.")


def _named_sets(sources: list[str]) -> dict[str, Any]:
    sets: dict[str, Any] = {}
    for text in sources:
        name, named, source = text.partition("=")
        if not named or "/" in name:
            name, source = Path(text.partition("@[")[0]).stem, text
        if name in sets:
            raise TreadleError(f"Two sets are called {name!r}. Name them, as in --data other={source}.")
        sets[name] = source
    return sets
