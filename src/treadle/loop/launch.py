"""Checks a run's inputs, puts its workers together, and takes them apart again."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from treadle.background import LoopThread
from treadle.errors import LearnerLost
from treadle.loop.config import Config
from treadle.loop.config_files import ConfigSource, load_config
from treadle.loop.display import Display
from treadle.loop.examiner import Examiner
from treadle.loop.folder import RunFolder
from treadle.loop.inputs import Inputs, load_inputs
from treadle.loop.promises import warn_of_broken_promises
from treadle.loop.resume import has_trained, prepare_folder, starting_step
from treadle.loop.teacher import GIVEN_IN_PYTHON, Teacher, check_teacher, load_teacher
from treadle.loop.warmup import discard_outdated, warmed_up, warmup_config
from treadle.metrics import Metrics
from treadle.queue.opening import trainer_link
from treadle.queue.sqlite import SqliteQueue
from treadle.types import Sampler

if TYPE_CHECKING:
    from treadle.algorithms.algorithm import Algorithm

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A finished run."""

    path: Path
    metrics: list[Metrics]
    """The lines of its `metrics.jsonl`."""


def train(
    config: ConfigSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    teacher: Sampler | None = None,
    from_step: int | None = None,
    accept_changes: bool = False,
    quiet: bool = False,
) -> Run:
    """Does what `treadle train` does: trains, or resumes the run that is in `out`.

    `config` is a Config, a mapping, a TOML file or a recipe's name, and `overrides` has dotted keys.
    `teacher` takes the place of `algorithm.teacher`, and is left open.
    Ctrl-C saves the last whole step and raises KeyboardInterrupt.
    """
    if teacher is not None:
        overrides = {**(overrides or {}), "algorithm.teacher": GIVEN_IN_PYTHON + teacher.chat.model}
    config = load_config(config, overrides)
    folder = RunFolder(config.out)
    with Display(quiet) as display, load_inputs(config) as inputs, folder.claim():
        warn_of_broken_promises(config)
        start = starting_step(folder, config, inputs.digest, from_step, accept_changes)
        if start > config.steps:
            log.info("%s is already at step %d. Raise --steps to train on.", folder.path, start)
        else:
            if config.warmup.data and not has_trained(folder):
                _warm_up(config, inputs, folder, quiet)
            with _teaching(config, inputs, teacher) as tutor:
                _train_through_losses(start, config, folder, inputs, tutor, display)
        display.finish(folder)
    return Run(folder.path, folder.metrics.read())


def _warm_up(config: Config, scored_as: Inputs, parent: RunFolder, quiet: bool) -> None:
    own, folder = warmup_config(config), parent.warmup
    value_head = _algorithm(config).needs_value_head  # It stays at zero, but RL loads the policy whole.
    discard_outdated(parent, own)
    log.info("Warming up with %d supervised steps.", own.steps)
    with Display(quiet) as display, load_inputs(own, evaluation=False) as inputs, folder.claim():
        inputs = replace(inputs, eval_sets=scored_as.eval_sets, eval_environment=scored_as.eval_environment)
        start = starting_step(folder, own, inputs.digest, None, False)
        _train_from(start, own, folder, inputs, None, display, value_head)


@contextlib.contextmanager
def _teaching(config: Config, inputs: Inputs, sampler: Sampler | None) -> Iterator[Teacher | None]:
    with contextlib.ExitStack() as stack:
        if sampler is not None:
            check_teacher(sampler.chat, config, inputs)
        elif config.algorithm.teacher:
            sampler = load_teacher(config.algorithm.teacher, config, inputs)
            stack.callback(_close, sampler.close)
        yield None if sampler is None else Teacher(inputs.player(sampler), config.rollout.concurrency)


def _train_through_losses(
    start: int, config: Config, folder: RunFolder, inputs: Inputs, teacher: Teacher | None, display: Display
) -> None:
    """When a cluster's learner is lost, the run resumes itself from its last checkpoint."""
    # If the loss comes before they are cleared away, checkpoints after --from-step are still there.
    losses, abandoned = 0, {step for step in folder.checkpoint_steps() if step > start}
    while True:
        try:
            return _train_from(start, config, folder, inputs, teacher, display)
        except LearnerLost as error:
            saved = max(set(folder.checkpoint_steps()) - abandoned, default=0)
            losses, start = 1 if saved > start else losses + 1, saved
            if config.cluster is None or losses > config.cluster.restarts:
                raise
            log.warning("%s Starting again from step %d.", error, start)


def _train_from(
    start: int,
    config: Config,
    folder: RunFolder,
    inputs: Inputs,
    teacher: Teacher | None,
    display: Display,
    value_head: bool = False,
) -> None:
    # Imported late, so that bad input is reported without the wait for torch.
    from treadle.loop.feed import Feed
    from treadle.loop.trainer import Trainer
    from treadle.loop.workers import run_workers

    rollout, algorithm = config.rollout, _algorithm(config)
    with contextlib.ExitStack() as stack:

        def closing(worker: _Closes) -> _Closes:
            stack.callback(_close, worker.close)
            return worker

        workers = closing(run_workers(config, inputs.chat, value_head=value_head or algorithm.needs_value_head))
        sampler, learner = workers.sampler, workers.learner
        origin = warmed_up(config, folder)
        reference = "reference" if algorithm.needs_reference and (config.lora.init or origin) else None
        if reference:
            learner.add_adapter(reference, config.lora)
        if origin and reference:
            learner.load(origin, adapter=reference, optimizer=False)
        if origin and not start:
            learner.load(origin, optimizer=False)
        if start:
            learner.load(folder.checkpoint(start))
            log.info("Resuming %s from step %d.", folder.path, start)

        prepare_folder(folder, config, inputs.digest, start)  # Only now that all of the above has worked.
        queue = closing(SqliteQueue(folder.queue_path, config.queue.capacity))
        crew = None
        if workers.cluster and workers.cluster.plan.environments:
            from treadle.loop.crew import Crew

            crew = closing(Crew(config, workers.cluster, cast(Any, sampler), queue))
        defaults = config.model, config.group_size, rollout.temperature
        link = crew.link if crew else closing(trainer_link(config.queue, queue, *defaults))
        background = closing(LoopThread("evaluation"))
        display.start(start, config.steps)
        Trainer(
            config=config,
            folder=folder,
            algorithm=algorithm,
            sampler=sampler,
            learner=learner,
            reference=reference,
            teacher=teacher,
            queue=queue,
            feed=closing(Feed(config, inputs, queue, link, sampler, start, crew)),
            examiner=Examiner(config, folder, inputs, sampler, learner, background),
            background=background,
            dtype=workers.dtype,
            report=display.update,
            finished=start,
        ).run()


def _algorithm(config: Config) -> "Algorithm":
    from treadle.algorithms.algorithm import Algorithm

    return Algorithm(config.algorithm, stale=config.rollout.max_staleness > 0, max_tokens=config.rollout.max_tokens)


class _Closable(Protocol):
    @property
    def close(self) -> Callable[[], None]: ...


_Closes = TypeVar("_Closes", bound=_Closable)


def _close(close: Callable[[], None]) -> None:
    try:
        close()
    except Exception as error:  # It must not hide an error that is already on its way up.
        log.warning("Cleaning up failed: %s: %s", type(error).__name__, error)
