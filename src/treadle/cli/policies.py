"""Commands that use a model, a run or an export."""

import asyncio
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from treadle.cli.files import print_lines
from treadle.cli.overrides import Overrides, parse_overrides, toml_or_text
from treadle.errors import TreadleError
from treadle.terminal import say

SAMPLING = ("model", "device", "dtype", "chat.", "deterministic", "engine.", "data.system_prompt", "data.prompt_suffix")
EVALUATING = (*SAMPLING, "seed", "reward", "eval.", "data.", "rollout.", "environment.", "sandbox.")


def export(run: str, /, *, to: str, merge: bool = False, step: int | None = None) -> None:
    """Write a run's result as a PEFT adapter, or as a model that transformers and vLLM load.

    Parameters
    ----------
    run
        A run folder.
    to
        A new folder.
    merge
        Add the adapter to the model's weights, and write the whole model.
    step
        The checkpoint to export. The default is the latest.
    """
    from treadle.loop.exporting import export

    say(f"Wrote {export(run, to, merge=merge, step=step)}.")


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
    from treadle.loop.config_files import load_config
    from treadle.loop.display import describe_evaluation
    from treadle.loop.evaluation import evaluate
    from treadle.loop.inputs import load_inputs
    from treadle.loop.targets import find_target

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


def sample(
    target: str,
    prompt: str,
    *overrides: Overrides,
    n: Annotated[int, Parameter(alias="-n")] = 1,
    max_tokens: int = 256,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    stop: list[str] | None = None,
    seed: int | None = None,
    step: int | None = None,
) -> None:
    """Sample a model, a run or an export, and print each answer as a JSON line.

    Parameters
    ----------
    target
        A hub id, a model folder, a run folder or an export.
    prompt
        The user's message. A run adds its system prompt, suffix and stop strings.
    overrides
        Any config key as a flag, such as `--device cpu`.
    n
        How many answers.
    max_tokens
        The longest answer.
    temperature
        0 takes the likeliest token.
    top_k
        Sample from the k likeliest tokens. 0 keeps them all.
    top_p
        Sample from the likeliest tokens that together have this probability.
    stop
        A string that ends the answer. Repeat it for several.
    seed
        Makes the answers repeatable.
    step
        Which of a run's checkpoints to sample. 0 is the untrained model.
    """
    from treadle.chat import Chat
    from treadle.data.prompts import with_system
    from treadle.loop.config_files import load_config
    from treadle.loop.targets import find_target
    from treadle.types import SamplingParams

    params = SamplingParams(
        n=n, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, stop=(*(stop or ()),), seed=seed
    )
    found = find_target(target, step)
    config = load_config(
        {"data": {"train": ""}, "reward": "exact", **found.settings}, parse_overrides(overrides, SAMPLING)
    )
    if stop is None:
        params = replace(params, stop=config.rollout.stop)
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise TreadleError("The prompt is not valid UTF-8.")
    chat = Chat(config.model, config.chat, config.remote_code)
    text, system = prompt + config.data.prompt_suffix, config.data.system_prompt
    tokens = chat.encode(with_system(text, system) if system else text)
    with closing(found.sampler(config, chat)) as sampler:
        samples = asyncio.run(sampler.sample(tokens, params))
    print_lines(
        {
            "completion": chat.turn_text(tokens, s.tokens, params.stop),
            "finish": s.finish,
            "tokens": s.tokens,
            "logprobs": s.logprobs,
        }
        for s in samples
    )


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
