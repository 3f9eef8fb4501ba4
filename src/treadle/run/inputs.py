"""Everything of a run that can be loaded and checked before the model's weights."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from treadle.chat import Chat
from treadle.config.run import Config
from treadle.data.demonstrations import Demonstrator
from treadle.data.repeats import without_repeats
from treadle.errors import TreadleError
from treadle.rewards import Grader, RewardConfig
from treadle.rollout.config import RolloutConfig
from treadle.rollout.environment import EnvironmentFactory
from treadle.rollout.episode import Driver, Player
from treadle.run.environments import Environments
from treadle.run.preflight import check_template
from treadle.run.sources import BySource, Source
from treadle.run.supervised import usable_rows
from treadle.runtime.environ import DETERMINISTIC, with_variables
from treadle.types import Sampler, Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    chat: Chat
    sources: list[Source]
    rollout: RolloutConfig
    eval_sets: dict[str, list[Task]]
    eval_environment: EnvironmentFactory | Driver
    eval_grader: Grader | None
    demonstrator: Demonstrator
    lengths: list[int]
    """The tokens of each training prompt, or of each whole row if the run is supervised."""
    eval_lengths: list[int]
    digest: str
    """Identifies the training rows, wherever their file lies."""

    @cached_property
    def tasks(self) -> list[Task]:
        return [task for source in self.sources for task in source.tasks]

    def source_of(self, task: Task) -> Source:
        return self._sources[id(task)]

    def player(self, sampler: Sampler) -> Player:
        return Player.from_config(self.rollout, BySource(self.source_of), sampler)

    @cached_property
    def _sources(self) -> dict[int, Source]:
        return {id(task): source for source in self.sources for task in source.tasks}


def digest_of(tasks: Iterable[Task]) -> str:
    digest = hashlib.sha256()
    for task in tasks:
        digest.update(json.dumps([task.prompt, task.answer, task.tools], default=str).encode())
    return digest.hexdigest()


@contextlib.contextmanager
def load_inputs(config: Config, *, training: bool = True, evaluation: bool = True) -> Iterator[Inputs]:
    """The flags say which data to read."""
    supervised, held_out = config.algorithm.supervised, not config.grades_evaluations
    if held_out and not training:
        raise TreadleError("The run has no reward to score answers with. Name one with --reward.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(with_variables(DETERMINISTIC if config.deterministic else {}))

        def checked(reward: RewardConfig | None, *sets: list[Task]) -> Grader | None:
            if reward is None or not any(sets):
                return None
            grader = stack.enter_context(Grader(reward))
            for tasks in sets:
                grader.check(tasks)
            return grader

        data = config.data
        environments = stack.enter_context(Environments(config))

        def load(source: str, supervised: bool) -> list[Task]:
            return environments.offer_tools(data.load(source, supervised=supervised))

        tasks = without_repeats(load(data.train, supervised), data.train, drop=data.drop_repeats) if training else []
        eval_sets = {name: load(source, held_out) for name, source in data.eval.items() if evaluation}
        grader = None if supervised else checked(config.reward, tasks)
        eval_grader = checked(config.eval.reward or config.reward, *eval_sets.values())
        environment, eval_environment = environments.graded_by(grader), environments.graded_by(eval_grader)

        chat, rollout = Chat(config.model, config.chat, config.remote_code), config.rollout
        check_template(config, chat, [*tasks, *(task for rows in eval_sets.values() for task in rows)])
        demonstrator = Demonstrator(chat)
        measured: list[tuple[Task, int]] = []
        evaluated: list[tuple[Task, int]] = []
        for rows in eval_sets.values():
            if held_out:
                evaluated += usable_rows(rows, demonstrator, chat.context, "Shorten them.", skip_long=False)
            else:
                room, own = _room(chat, config.eval.max_tokens or rollout.max_tokens), _measured(rows, chat)
                _refuse_long(own, room, "Shorten them or lower eval.max_tokens.")
                evaluated += own
        if training and supervised:
            limit = min(chat.context, rollout.max_prompt_tokens or chat.context)
            remedy = "Shorten them, raise any rollout.max_prompt_tokens or set rollout.skip_long_prompts = true."
            measured = usable_rows(tasks, demonstrator, limit, remedy, rollout.skip_long_prompts)
        elif training:
            room = _room(chat, rollout.max_tokens)
            measured = _fitting(tasks, chat, min(room, rollout.max_prompt_tokens or room), rollout.skip_long_prompts)
        yield Inputs(
            chat=chat,
            sources=[Source([task for task, _ in measured], grader, environment)],
            rollout=rollout,
            eval_sets=eval_sets,
            eval_environment=eval_environment,
            eval_grader=eval_grader,
            demonstrator=demonstrator,
            lengths=[length for _, length in measured],
            eval_lengths=[length for _, length in evaluated],
            digest=digest_of(task for task, _ in measured),
        )


def _room(chat: Chat, max_tokens: int) -> int:
    if max_tokens >= chat.context:
        raise TreadleError(f"max_tokens is {max_tokens}, but the model's whole context is {chat.context}. Lower it.")
    return chat.context - max_tokens


def _fitting(tasks: list[Task], chat: Chat, limit: int, skip: bool) -> list[tuple[Task, int]]:
    measured = _measured(tasks, chat)
    fitting = [(task, length) for task, length in measured if length <= limit]
    if not skip or not fitting:
        remedy = "Raise rollout.max_prompt_tokens, lower rollout.max_tokens or set rollout.skip_long_prompts = true."
        _refuse_long(measured, limit, remedy)
    if long := len(tasks) - len(fitting):
        log.warning("Leaving out %d of %d rows, whose prompts are over %d tokens.", long, len(tasks), limit)
    return fitting


def _measured(tasks: Sequence[Task], chat: Chat) -> list[tuple[Task, int]]:
    measured = []
    for task in tasks:
        try:
            measured.append((task, len(chat.encode(task.prompt, task.tools))))
        except TreadleError as error:
            raise TreadleError(f"{task.where}: {error}") from error
    return measured


def _refuse_long(measured: list[tuple[Task, int]], limit: int, remedy: str) -> None:
    if long := [(task, length) for task, length in measured if length > limit]:
        task, length = long[0]
        raise TreadleError(
            f"{task.where}: the prompt is {length} tokens with its chat template, and the limit is {limit}. "
            f"Rows over it: {len(long)}. {remedy}"
        )
