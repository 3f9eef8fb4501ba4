"""Checks a run's inputs, puts its workers together, and takes them apart again."""

import contextlib
import logging
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.config.loading import ConfigSource, load_config
from treadle.config.run import Config
from treadle.errors import Diverged, LearnerLost, NeedsFlags, NoRoom, ProofFailed
from treadle.inputs.loading import Inputs, load_inputs, resolved
from treadle.inputs.preflight import check_golds, show_prompt
from treadle.loop.callbacks.base import RunState
from treadle.loop.callbacks.checkpoints import Checkpointer
from treadle.loop.callbacks.display import Display
from treadle.loop.callbacks.evaluation import Evaluator
from treadle.loop.callbacks.first_episodes import FirstEpisodes
from treadle.loop.callbacks.tracking import Trackers, check_trackers
from treadle.loop.callbacks.users import UsersCallbacks
from treadle.loop.stopwatch import Stopwatch
from treadle.monitor.metrics import Metrics
from treadle.protocols import Sampler
from treadle.queue.sqlite import SqliteQueue
from treadle.queue.store import RunStore
from treadle.run.assembly import check_workers, closed_with, make_algorithm, restore_policy, teaching
from treadle.run.determinism import check_promises
from treadle.run.folder import RunFolder, refuse_runs_files
from treadle.run.recovery import discard_unsaved, way_back
from treadle.run.resume import (
    has_trained,
    keeping_revisions,
    prepare_folder,
    starting_step,
    with_fingerprints,
    with_stored_pins,
    with_stored_rate,
)
from treadle.run.teacher import GIVEN_IN_PYTHON, Teacher, chat_to_load
from treadle.run.warmup import discard_outdated, needs_warming, warmup_config
from treadle.runtime.restoring import leaving_no_trace
from treadle.runtime.threads import LoopThread

if TYPE_CHECKING:
    from treadle.planning.plan import MemoryPlan

log = logging.getLogger(__name__)

NODE_POLL_SECONDS = 10.0


@dataclass(frozen=True)
class Run:
    """A finished run."""

    path: Path
    metrics: list[Metrics]
    """The lines of its `metrics.jsonl`."""


@leaving_no_trace()
def train(
    config: ConfigSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    callbacks: Iterable[Any] = (),
    teacher: Sampler | None = None,
    from_step: int | None = None,
    accept_changes: bool = False,
    quiet: bool = False,
    profile: bool = False,
) -> Run:
    """Does what `treadle train` does: trains, or resumes the run that is in `out`.

    `config` is a Config, a mapping, a TOML file or a recipe's name, and `overrides` has dotted keys.
    A callback has some of `on_step(step, metrics)`, `on_eval(step, metrics)`, `on_checkpoint(step, path)` and
    `on_end()`, and may return `treadle.STOP`.
    `teacher` takes the place of `algorithm.teacher`, and is left open.
    Ctrl-C saves the last whole step and raises KeyboardInterrupt.
    """
    if teacher is not None:
        overrides = {**(overrides or {}), "algorithm.teacher": GIVEN_IN_PYTHON + teacher.chat.model}
    config, users = load_config(config, overrides), UsersCallbacks(callbacks)
    check_trackers(config.tracking)
    refuse_runs_files(config.out, "--out")
    folder = RunFolder(config.out)
    config = with_stored_pins(with_stored_rate(folder, config))
    with Display(quiet) as display, keeping_revisions(folder, config), load_inputs(config) as inputs, folder.claim():
        config = resolved(config, inputs)
        check_promises(config, inputs.chat, folder.config() if has_trained(folder) else None)
        inputs = with_fingerprints(folder, config, inputs, accept_changes)
        start = starting_step(folder, config, inputs, from_step, accept_changes)
        if start > config.steps:
            if folder.lost_config:
                folder.write_config(config, inputs.digest, inputs.fingerprints)
            log.info("%s is already at step %d. Raise --steps to train on.", folder.path, start)
        else:
            if start == 0:
                _preflight(config, inputs)
            check_workers(config, inputs)
            plan = _plan(config, inputs)
            if needs_warming(folder, config, start, make_algorithm(config).needs_reference):
                _warm_up(config, inputs, folder, quiet, may_differ=accept_changes or not start)
            with teaching(config, inputs, teacher) as teacher_scorer:
                _train_with_restarts(start, config, folder, inputs, plan, teacher_scorer, display, users, profile)
        display.finish(folder)
        users.call("on_end")
    return Run(folder.path, folder.metrics.read())


def _preflight(config: Config, inputs: Inputs) -> None:
    chat = inputs.chat
    for name, source in inputs.sources.items():
        task = source.tasks[0]
        if config.algorithm.supervised:
            show_prompt(task.where, chat, inputs.demonstrator.trajectories(task)[0].tokens.tolist())
        elif not config.of_source(name).environment.makes_prompts:
            show_prompt(task.where, chat, chat.encode(task.prompt, task.tools))
    for title, source in inputs.titled():
        if source.grader and source.reward:
            check_golds(title, source.reward, source.grader, chat, source.tasks)


def _plan(config: Config, inputs: Inputs) -> "MemoryPlan | None":
    from treadle.planning.applying import plan_here  # Late, like the imports of `_train_from`.

    return plan_here(config, inputs, chat_to_load(config, inputs))


def _warm_up(config: Config, scored_as: Inputs, parent: RunFolder, quiet: bool, *, may_differ: bool) -> None:
    own, folder = warmup_config(config), parent.warmup
    value_head = make_algorithm(config).needs_value_head  # It stays at zero, but RL loads the policy whole.
    discard_outdated(parent, own)
    log.info("Warming up with %d supervised steps.", own.steps)
    with Display(quiet) as display, load_inputs(with_stored_pins(own), evaluation=False) as inputs, folder.claim():
        inputs = replace(inputs, evaluations=scored_as.evaluations, eval_lengths=scored_as.eval_lengths)
        inputs = with_fingerprints(folder, own, inputs)
        if not may_differ and folder.exists and folder.record()["data_digest"] != inputs.digest:
            problem = "The warm-up's weights are the run's reference and must be made again, but warmup.data differs."
            raise NeedsFlags(problem, {"--accept-changes": None}, "go on with another reference")
        try:
            start = starting_step(folder, own, inputs, None, False)
        except NeedsFlags as error:  # It is short, and flags would reach the run and not its warm-up.
            log.warning("%s The warm-up starts again.", error.problem)
            start = 0
        try:
            _train_from(start, own, folder, inputs, _plan(own, inputs), None, display, value_head=value_head)
        except Diverged as error:
            remedy = way_back(folder, own, error)
            if "--dtype" in remedy.flags:
                raise remedy from error
            lower = {"--warmup.lr": remedy.flags["--optimizer.lr"]}
            raise NeedsFlags(f"The warm-up has diverged. {error}", lower, "make it again with a lower rate") from error


def _train_with_restarts(
    start: int,
    config: Config,
    folder: RunFolder,
    inputs: Inputs,
    plan: "MemoryPlan | None",
    teacher: Teacher | None,
    display: Display,
    users: UsersCallbacks,
    profile: bool,
) -> None:
    """When a cluster's learner is lost, the run resumes itself from its last checkpoint."""
    # If the loss comes before they are cleared away, checkpoints after --from-step are still there.
    worker_failures, abandoned = 0, {step for step in folder.checkpoint_steps() if step > start}
    waits_until = 0.0
    while True:
        try:
            return _train_from(start, config, folder, inputs, plan, teacher, display, users=users, profile=profile)
        except Diverged as error:
            raise way_back(folder, config, error) from error
        except ProofFailed:
            discard_unsaved(folder)
            raise
        except LearnerLost as error:
            saved = max(set(folder.checkpoint_steps()) - abandoned, default=0)
            worker_failures, start = 1 if saved > start else worker_failures + 1, saved
            if config.cluster is None or worker_failures > config.cluster.restarts:
                raise
            log.warning("%s Starting again from step %d.", error, start)
            waits_until = time.monotonic() + config.cluster.deadline
        except NoRoom as error:
            if time.monotonic() > waits_until:
                raise
            log.warning("Waiting for another node to join, for up to cluster.deadline. %s", error)
            time.sleep(min(NODE_POLL_SECONDS, waits_until - time.monotonic()))


def _train_from(
    start: int,
    config: Config,
    folder: RunFolder,
    inputs: Inputs,
    plan: "MemoryPlan | None",
    teacher: Teacher | None,
    display: Display,
    *,
    users: UsersCallbacks | None = None,
    value_head: bool = False,
    profile: bool = False,
) -> None:
    # Imported late, so that bad input is reported without the wait for torch.
    from treadle.loop.callbacks.profiling import Profiler
    from treadle.loop.trainer import Trainer
    from treadle.loop.workers import run_workers
    from treadle.planning import summary
    from treadle.planning.applying import plan_cluster, with_episodes_cut
    from treadle.producers.opening import open_rollouts

    algorithm = make_algorithm(config)
    with contextlib.ExitStack() as stack:
        workers = closed_with(
            stack, run_workers(config, inputs.chat, plan, value_head=value_head or algorithm.needs_value_head)
        )
        if workers.cluster:
            stack.enter_context(workers.cluster.blaming_nodes())
        sampler, learner = workers.sampler, workers.learner
        plan = plan_cluster(config, inputs, workers.hardware) if workers.cluster else plan
        playing, inputs = with_episodes_cut(config, inputs, plan)
        if plan and plan.binds:
            log.info("%s", summary.decisions(plan))
        reference = restore_policy(learner, config, folder, start, algorithm.needs_reference)
        if start:
            log.info("Resuming %s from step %d.", folder.path, start)

        prepare_folder(folder, config, inputs, start)  # Only now that all of the above has worked.
        folder.write_device(workers.hardware | {"plan": plan and summary.record(plan)})
        queue = closed_with(stack, SqliteQueue(folder.queue_path, config.queue.capacity))
        store, background = RunStore(queue), closed_with(stack, LoopThread("evaluation"))
        evaluations = [line for line in folder.metrics.read() if "time/eval" in line]
        state = RunState(metrics=folder.metrics, evaluations=evaluations, background=background, finished=start)
        if users:
            users.state = state
            state.callbacks.append(users)
        state.callbacks += [
            Checkpointer(config, folder, learner, store, state),
            Evaluator(config, folder, inputs, sampler, learner, state),
            FirstEpisodes(config, inputs.chat, start),
            display,
            closed_with(stack, Trackers(config, folder)),
        ]
        display.start(start, config.steps, folder.metrics.read())
        Trainer(
            config=config,
            algorithm=algorithm,
            workers=workers,
            reference=reference,
            teacher=teacher,
            store=store,
            rollouts=open_rollouts(stack, playing, inputs, workers, queue, start),
            stopwatch=closed_with(stack, Profiler(config, folder, start)) if profile else Stopwatch(),
            state=state,
        ).run()
