"""Everything of a run that can be loaded and checked before the model's weights."""

import contextlib
import gc
import hashlib
import json
import logging
from collections.abc import Iterable, Iterator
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
from treadle.run.lengths import fitting, room_for_prompt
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
        return self.sources[0] if len(self.sources) == 1 else self._sources[id(task)]

    def player(self, sampler: Sampler) -> Player:
        return Player.from_config(self.rollout, BySource(self.source_of), sampler)

    @cached_property
    def _sources(self) -> dict[int, Source]:
        return {id(task): source for source in self.sources for task in source.tasks}


def digest_of(tasks: Iterable[Task]) -> str:
    digest, encode = hashlib.sha256(), json.JSONEncoder(default=str).encode
    for task in tasks:  # The text of one list, in parts: a string alone is encoded several times quicker.
        tools = "null" if task.tools is None else encode(task.tools)
        digest.update(f"[{encode(task.prompt)}, {encode(task.answer)}, {tools}]".encode())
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
            with _no_collection():
                return environments.offer_tools(data.load(source, supervised=supervised))

        tasks = without_repeats(load(data.train, supervised), data.train, drop=data.drop_repeats) if training else []
        eval_sets = {name: load(source, held_out) for name, source in data.eval.items() if evaluation}
        grader = None if supervised else checked(config.reward, tasks)
        eval_grader = checked(config.eval.reward or config.reward, *eval_sets.values())
        environment, eval_environment = environments.graded_by(grader), environments.graded_by(eval_grader)

        chat, rollout = Chat(config.model, config.chat, config.remote_code), config.rollout
        check_template(config, chat, [*tasks, *(task for rows in eval_sets.values() for task in rows)])
        demonstrator = Demonstrator(chat)
        lengths: list[int] = []
        eval_lengths: list[int] = []
        for rows in eval_sets.values():
            if held_out:
                eval_lengths += usable_rows(rows, demonstrator, chat.context, "Shorten them.", skip_long=False)[1]
            else:
                room = room_for_prompt(chat, config.eval.max_tokens or rollout.max_tokens)
                eval_lengths += fitting(rows, chat, room, "Shorten them or lower eval.max_tokens.", skip=False)[1]
        if training and supervised:
            limit = min(chat.context, rollout.max_prompt_tokens or chat.context)
            remedy = "Shorten them, raise any rollout.max_prompt_tokens or set rollout.skip_long_prompts = true."
            tasks, lengths = usable_rows(tasks, demonstrator, limit, remedy, rollout.skip_long_prompts)
        elif training:
            limit = min(room_for_prompt(chat, rollout.max_tokens), rollout.max_prompt_tokens or chat.context)
            remedy = (
                "Raise rollout.max_prompt_tokens, lower rollout.max_tokens or set rollout.skip_long_prompts = true."
            )
            tasks, lengths = fitting(tasks, chat, limit, remedy, skip=rollout.skip_long_prompts)
        yield Inputs(
            chat=chat,
            sources=[Source(tasks, grader, environment)],
            rollout=rollout,
            eval_sets=eval_sets,
            eval_environment=eval_environment,
            eval_grader=eval_grader,
            demonstrator=demonstrator,
            lengths=lengths,
            eval_lengths=eval_lengths,
            digest=digest_of(tasks),
        )


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Rows hold no cycles, and the collector would walk all of them again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
