"""`treadle sample`."""

import asyncio
from contextlib import closing
from dataclasses import replace
from typing import Annotated

from cyclopts import Parameter

from treadle.commands import Checkpoint
from treadle.config.flags import SAMPLING, Overrides, parse_overrides
from treadle.errors import TreadleError, suggest
from treadle.monitor.terminal import print_lines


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
    step: Checkpoint = None,
    source: str | None = None,
    accept_changes: bool = False,
) -> None:
    """Sample a model, a run or an export, and print each answer as a JSON line.

    Parameters
    ----------
    target
        A hub id, a model folder, a run folder or an export.
    prompt
        The user's message. A run adds its system prompt, suffix, stop strings and constraint.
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
    source
        The source of a run's mix whose system prompt, suffix and constraint to use.
    accept_changes
        Sample a run even though its base model has changed since.
    """
    from treadle.chat import Chat
    from treadle.config.loading import load_config
    from treadle.data.prompts import with_system
    from treadle.inputs.constraints import constraint_for_prompt
    from treadle.run.targets import find_target
    from treadle.types import SamplingParams

    params = SamplingParams(
        n=n, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, stop=(*(stop or ()),), seed=seed
    )
    found = find_target(target, step)
    given = parse_overrides(overrides, SAMPLING)
    config = load_config({"data": {"train": ""}, "reward": "exact", **found.settings}, given)
    if source is not None and source not in config.mix:
        hint = suggest(source, config.mix) if config.mix else "There is no mix."
        raise TreadleError(f"--source is {source!r}, which is no source of a mix. {hint}")
    constraint = constraint_for_prompt(config, source, is_given=any(key.startswith("rollout.") for key in given))
    data = config.of_source(source).data
    if stop is None:
        params = replace(params, stop=config.rollout.stop)
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise TreadleError("The prompt is not valid UTF-8.")
    found.check_base(config, given, accept_changes)
    chat = Chat(config.model, config.chat, config.remote_code)
    text = prompt + given.get("data.prompt_suffix", data.prompt_suffix)
    system = given.get("data.system_prompt", data.system_prompt)
    tokens = chat.encode(with_system(text, system) if system else text)
    if constraint:
        constraint.check(chat, tokens, params, "--max-tokens")
        params = constraint.sampling(chat, tokens, params)
    with closing(found.sampler(config, chat)) as sampler:
        samples = asyncio.run(sampler.sample(tokens, params))
    print_lines(
        {
            "completion": chat.turn_text(tokens, s.tokens, params.stop, config.rollout.keep_stop),
            "finish": s.finish,
            "tokens": s.tokens,
            "logprobs": s.logprobs,
        }
        for s in samples
    )
