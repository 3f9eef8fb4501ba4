"""`treadle train --dry-run`: all that can be known of a run without its weights, and without writing anything."""

import math
import subprocess
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from pathlib import Path

import torch

from treadle.chat import Chat
from treadle.chat.images import images_in
from treadle.device import choose_device, free_memory
from treadle.errors import TreadleError
from treadle.hub import ADAPTER_CONFIG, read_json
from treadle.loop.assembly import make_algorithm
from treadle.loop.config import Config
from treadle.loop.folder import RunFolder
from treadle.loop.inputs import Inputs, load_inputs
from treadle.loop.memory import Estimate, read_shape
from treadle.loop.promises import warn_of_broken_promises
from treadle.loop.rehearsal import play_one_turn, try_reward
from treadle.loop.resume import has_trained, starting_step
from treadle.loop.targets import find_target
from treadle.loop.teacher import checked_chat
from treadle.loop.tracking import check_trackers
from treadle.loop.warmup import warmup_config
from treadle.model.config import LoraConfig
from treadle.queue.transfer_service import check_installed
from treadle.rewards import Grader

MEASURED_ROWS = 256
FINDS_VLLM = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('vllm'))"


def check_run(config: Config, from_step: int | None, accept_changes: bool) -> Iterator[str]:
    """The lines of a report. It raises whatever would stop the run."""
    check_trackers(config.tracking)
    if config.cluster or config.queue.backend != "sqlite":
        check_installed("[cluster]" if config.cluster else "TransferQueue")
    _check_adapter(config.lora)
    with load_inputs(config) as inputs:
        warn_of_broken_promises(config, inputs.chat)
        make_algorithm(config)
        _check_vllm(config, inputs)
        name = config.algorithm.teacher
        teacher = checked_chat(find_target(name), config, inputs) if name else None
        yield _start(config, inputs, from_step, accept_changes)
        yield from _data(config, inputs)
        yield from _rewards(config, inputs)
        if config.algorithm.supervised:
            yield from _demonstration(inputs)
            opening, failure = 0, None
        else:
            opening, failure = yield from _episode(config, inputs)
        yield from _memory(config, inputs, opening, teacher)
    if failure:
        raise TreadleError(f"The episode that was tried failed, and a run stops if all of its first do. {failure}")
    yield "\nNothing was written. Leave --dry-run out to train."


def _check_adapter(lora: LoraConfig) -> None:
    if not lora.init:
        return
    if not (file := Path(lora.init).expanduser() / ADAPTER_CONFIG).is_file():
        raise TreadleError(f"lora.init is {lora.init}, which has no {ADAPTER_CONFIG}. Name a PEFT adapter.")
    rank, alpha = map(read_json(file).get, ("r", "lora_alpha"))
    if (rank, alpha) != (lora.rank, lora.alpha or lora.rank):
        raise TreadleError(f"lora.init has rank {rank} and alpha {alpha}. Set lora.rank and lora.alpha to its own.")


def _check_vllm(config: Config, inputs: Inputs) -> None:
    vllm = config.vllm
    sampled = [] if config.algorithm.supervised else [inputs.tasks]
    sampled += inputs.eval_sets.values() if config.grades_evaluations else []
    if vllm.enabled and any(images_in(task.prompt) for tasks in sampled for task in tasks):
        raise TreadleError("Treadle does not send images to vLLM. Remove [vllm] to train on images.")
    if vllm.launch and not _elsewhere(config):
        python = vllm.interpreter()
        if subprocess.run([python, "-c", FINDS_VLLM], check=False).returncode:
            raise TreadleError(f"vLLM is not installed for {python}. Set vllm.python to its environment's interpreter.")


def _elsewhere(config: Config) -> bool:
    """Whether the workers are meant for other machines than this one."""
    cluster = config.cluster
    return bool(cluster and (cluster.address or (config.device == "cuda" and not torch.cuda.is_available())))


def _start(config: Config, inputs: Inputs, from_step: int | None, accept_changes: bool) -> str:
    folder = RunFolder(config.out)
    folder.check_usable()
    start = starting_step(folder, config, inputs.digest, from_step, accept_changes)
    if start >= config.steps:
        return f"Run: {folder.path} is already at step {start}, so nothing would train. Raise --steps to train on."
    if start:
        return f"Run: it would resume {folder.path} from step {start}, and train to step {config.steps}."
    again = ", discarding the steps that are there" if has_trained(folder) else ""
    return f"Run: it would start in {folder.path}{again}, and train to step {config.steps}."


def _data(config: Config, inputs: Inputs) -> Iterator[str]:
    draws = config.steps * config.rollout.prompts
    yield f"Data: {len(inputs.tasks)} training rows. The run draws {draws}, or {draws / len(inputs.tasks):.3g} passes."
    yield from (f"  {len(tasks)} rows in the evaluation set {name!r}." for name, tasks in inputs.eval_sets.items())
    if config.warmup.data:
        with load_inputs(warmup_config(config), evaluation=False) as warmup:
            yield f"  {len(warmup.tasks)} rows for the {config.warmup.steps} steps of the warm-up."


def _rewards(config: Config, inputs: Inputs) -> Iterator[str]:
    if inputs.grader:
        yield from try_reward("Reward", inputs.grader, inputs.chat, inputs.tasks)
    if inputs.eval_sets and (reward := config.eval.reward or config.reward):
        with ExitStack() as stack:
            grader = (None if config.eval.reward else inputs.grader) or stack.enter_context(Grader(reward))
            for name, tasks in inputs.eval_sets.items():
                yield from try_reward(f"Reward of {name!r}", grader, inputs.chat, tasks)


def _episode(config: Config, inputs: Inputs) -> Generator[str, None, tuple[int, str | None]]:
    """Returns how many tokens the environment adds to a row's prompt, and its error if it failed."""
    task = inputs.tasks[0]
    prompt, episode = play_one_turn(inputs, task)
    if config.environment.kind:
        reply = "the row's answer" if task.answer else "a stock reply"
        result = f"earned {episode.reward:.3g}" if episode.reward is not None else f"got no reward: {episode.error}"
        yield f"Environment: an episode of one turn, with {reply}, ended as {episode.reason!r} and {result}"
    yield _framed(f"{task.where}, as the model gets it: {len(prompt)} tokens", inputs.chat.decode(prompt))
    opening = len(prompt) - len(inputs.chat.encode(task.prompt, task.tools))
    return opening, episode.error if episode.status == "failed" else None


def _demonstration(inputs: Inputs) -> Iterator[str]:
    task = inputs.tasks[0]
    row = inputs.demonstrator.trajectories(task)[0]
    title = f"{task.where}, as the model gets it: {len(row.tokens)} tokens"
    yield _framed(title, inputs.chat.decode(row.tokens.tolist()))
    yield _framed(f"The {row.mask.sum()} of them that train", inputs.chat.decode(row.tokens[row.mask].tolist()))


def _framed(title: str, text: str) -> str:
    return f"\n----- {title} -----\n{text}\n-----"


def _memory(config: Config, inputs: Inputs, opening: int, teacher: Chat | None) -> Iterator[str]:
    if config.server:
        yield f"\nMemory: the model lives on {config.server}, which was not contacted."
        return
    chat, cluster, elsewhere = inputs.chat, config.cluster, _elsewhere(config)
    device = torch.device("cuda") if elsewhere and config.device == "cuda" else choose_device(config.device)
    free = math.inf if elsewhere else free_memory(device)
    shape, (prompt, answer) = read_shape(chat, config.lora), _lengths(config, inputs, opening)
    taught = read_shape(teacher, LoraConfig(rank=0)).parameters if teacher else 0
    estimate = Estimate(config, shape, device, free, prompt, answer, chat.vocab_size, taught)
    yield (
        f"\nMemory on {device}, estimated for {shape.parameters:,} parameters, of which "
        f"{shape.adapter or shape.parameters:,} train, and rows of {prompt + answer} tokens:"
    )
    peaks = {}
    for worker, parts in estimate.workers().items():
        peaks[worker] = estimate.peak(parts)
        turns = ", since the activations and the cache take turns" if peaks[worker] < sum(parts.values()) else ""
        yield f"  {worker}: {_gib(peaks[worker])} at the peak{turns}"
        yield from (f"    {_gib(size):>11}  {name}" for name, size in parts.items() if size)
    if config.vllm.enabled:
        yield "  vLLM takes its own share besides: see `gpu_memory_utilization` in vllm.options."
    if elsewhere:
        yield "  What is free on the cluster's machines is not known here."
        return
    needed = max(peaks.values())
    if cluster and (device.type == "cpu" or cluster.share_gpus):
        counts = (
            (cluster.learners, cluster.samplers * (not config.vllm.enabled), 1) if device.type == "cpu" else (1, 1, 1)
        )
        needed = sum(peak * count for peak, count in zip(peaks.values(), filter(None, counts), strict=False))
    remedy = 'Set lora.rank above 0, dtype = "bfloat16" or learner.recompute = true, or choose a smaller model.'
    verdict = "so it should fit." if needed <= free else f"so it will probably not fit. {remedy}"
    yield f"  That is {_gib(needed)} on one device, and {_gib(free)} is free, {verdict}"


def _lengths(config: Config, inputs: Inputs, opening: int) -> tuple[int, int]:
    """The longest prompt among rows from all over the data, and the most that can follow it."""
    chat, rollout = inputs.chat, config.rollout
    tasks = inputs.tasks[:: max(1, len(inputs.tasks) // MEASURED_ROWS)]
    if config.algorithm.supervised:
        return max(len(row.tokens) for task in tasks for row in inputs.demonstrator.trajectories(task)), 0
    prompt = opening + max(len(chat.encode(task.prompt, task.tools)) for task in tasks)
    turns = rollout.max_turns if config.environment.kind else 1
    room = min(chat.context, rollout.max_episode_tokens or chat.context) - prompt
    return prompt, max(1, min(room, turns * rollout.max_tokens))


def _gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"
