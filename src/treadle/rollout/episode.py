"""Plays one episode."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol, runtime_checkable

from treadle.chat import Tools, as_messages
from treadle.chat.constraints import Constraint
from treadle.chat.images import images_in, read_images, without_images
from treadle.chat.oversize import overlong
from treadle.errors import ExceedsCache, TreadleError
from treadle.protocols import Sampler
from treadle.rollout.config import RolloutConfig
from treadle.rollout.environment import CALL_DEADLINE, Action, EnvironmentFactory, Opening, PromptEnvironment, Step
from treadle.rollout.guarded import Guarded
from treadle.rollout.transcript import Transcript
from treadle.runtime.stalls import advanced
from treadle.types import Message, Sample, SamplingParams, Status, Task, Trajectory
from treadle.usercode.blame import FAULTS, Displaced, Stuck, describe, raised_at, shortened
from treadle.usercode.deadline import calling_users_code
from treadle.usercode.pool import replaying
from treadle.usercode.watched_loop import REPLAYS, WatchedLoop

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 0.5

_ENVIRONMENTS = WatchedLoop("environments")
"""One for the process, so that a client which environments share stays on one loop."""

OnTurn = Callable[[Trajectory], object] | None
"""Called with the episode so far, after each turn that another will follow."""


class _EnvironmentFailure(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.reason = reason


@runtime_checkable
class Driver(Protocol):
    """Takes an environment's place where the other side decides when the model speaks, as an agent does."""

    async def play(
        self, runner: "EpisodeRunner", task: Task, group: str, episode: int, seed: int
    ) -> list[Trajectory]: ...


@dataclass(frozen=True)
class EpisodeRunner:
    """A sampler, a kind of environment and the limits on their episodes."""

    environment: EnvironmentFactory | Driver
    sampler: Sampler
    params: SamplingParams
    timeout: float = 600.0
    max_turns: int = 32
    retries: int = 0
    max_episode_tokens: int | None = None
    episode_timeout: float | None = None
    keep_stop: bool = False
    constraint: Constraint | None = None
    """It holds for each turn."""
    _cache_sizes: set[int] = field(default_factory=set, repr=False, compare=False)

    @classmethod
    def from_config(
        cls, config: RolloutConfig, environment: EnvironmentFactory | Driver, sampler: Sampler
    ) -> "EpisodeRunner":
        return cls(
            environment,
            sampler,
            config.sampling(),
            timeout=config.timeout,
            max_turns=config.max_turns,
            retries=config.retries,
            max_episode_tokens=config.max_episode_tokens,
            episode_timeout=config.episode_timeout,
            keep_stop=config.keep_stop,
        )

    @property
    def most_tokens(self) -> int:
        context = self.sampler.chat.context
        return min(context, self.max_episode_tokens or context)

    @property
    def reason_when_full(self) -> str:
        return "context" if self.most_tokens == self.sampler.chat.context else "token_limit"

    async def play(self, task: Task, group: str, episode: int, seed: int, on_turn: OnTurn = None) -> list[Trajectory]:
        """The episode's parts. An environment that fails gives a failed one; a sampler that fails raises."""
        if isinstance(self.environment, Driver):
            return await self.environment.play(self, task, group, episode, seed)
        if getattr(self.environment, "keywords", {}).get("environment") is PromptEnvironment:  # No code of users'.
            return [await _Episode(self, task, group, episode, seed, on_turn).run(self.environment)]
        loop = asyncio.get_running_loop()
        report = (lambda so_far: loop.call_soon_threadsafe(on_turn, so_far)) if on_turn else None
        replays = REPLAYS
        while True:
            played = _Episode(self, task, group, episode, seed, report)
            patience = min(self.timeout, self.episode_timeout or self.timeout)
            try:
                with replaying(replays < REPLAYS):
                    return [await _ENVIRONMENTS.run(partial(played.run, self.environment), patience)]
            except Displaced as error:
                if (replays := replays - 1) < 0 or (on_turn and played.steps):  # Its turns have been handed out.
                    return [played.given_up(f"Another episode's environment blocked the event loop or crashed{error}.")]
            except Stuck as error:
                return [played.given_up(f"The environment did not let go after {patience:g} s{error}.")]

    async def sample(self, prompt: list[int], params: SamplingParams) -> Sample:
        """An answer that could outgrow the KV cache is cut where the cache ends."""
        try:
            return await self._sample(prompt, params)
        except ExceedsCache as full:
            if not params.max_tokens:
                raise
            if full.tokens not in self._cache_sizes:
                self._cache_sizes.add(full.tokens)
                log.warning("Episodes are cut at %d tokens. %s", full.tokens, full)
            if full.tokens <= len(prompt):
                raise
            return await self._sample(prompt, replace(params, max_tokens=full.tokens - len(prompt)))

    async def _sample(self, prompt: list[int], params: SamplingParams) -> Sample:
        for attempt in range(self.retries):
            try:
                return (await self.sampler.sample(prompt, params))[0]
            except (ConnectionError, TimeoutError) as error:
                log.warning("The sampler failed (%s: %s). Trying again.", type(error).__name__, error)
                await asyncio.sleep(FIRST_RETRY_SECONDS * 2**attempt)
        return (await self.sampler.sample(prompt, params))[0]


class _Episode:
    def __init__(self, runner: EpisodeRunner, task: Task, group: str, index: int, seed: int, on_turn: OnTurn) -> None:
        self.on_turn = on_turn
        self.runner, self.task, self.group, self.index = runner, task, group, index
        self.params = replace(runner.params, n=1, seed=seed, first_index=index)
        self.chat, self.transcript = runner.sampler.chat, Transcript(runner.sampler.chat.routing)
        self.prompt: str | list[Message] = task.prompt
        self.steps: list[Step] = []
        self.text = ""
        self.history: list[Message] = []
        self.tools: Tools = None
        self.deadline: asyncio.Timeout

    async def run(self, factory: EnvironmentFactory) -> Trajectory:
        environment, self.deadline = Guarded(factory, self.task), asyncio.timeout(self.runner.episode_timeout)
        try:
            async with self.deadline:
                async with self._environment_call("The environment's set-up", self.deadline):
                    self._open(await environment.reset())
                return self._result(*await self._take_turns(environment))
        except _EnvironmentFailure as failure:
            return self._result("failed", failure.reason, str(failure))
        except TimeoutError as error:
            if not self.deadline.expired():
                raise
            return self.given_up(f"The episode took over {self.runner.episode_timeout:g} s{raised_at(error)}.")
        finally:
            await self._close(environment)
            advanced()

    def given_up(self, why: str) -> Trajectory:
        return self._result("failed", "timeout", why)

    def _open(self, first: str | list[Message] | Opening) -> None:
        opening = first if isinstance(first, Opening) else Opening(first)
        prompt = read_images(opening.prompt)
        if estimate := overlong(self.chat, prompt, most := self.runner.most_tokens):
            raise TreadleError(f"the prompt has about {estimate} tokens, and an episode may have {most}")
        tokens = self.chat.encode(prompt, opening.tools)
        if not 0 < len(tokens) < most:
            raise TreadleError(f"the prompt has {len(tokens)} tokens, and an episode may have {most}")
        self.prompt, self.history, self.tools = opening.prompt, [*as_messages(prompt)], opening.tools
        self.transcript.observe(tokens, images_in(prompt))

    async def _take_turns(self, environment: Guarded) -> tuple[Status, str]:
        while True:
            room = self.runner.most_tokens - len(self.transcript.tokens)
            params = self.params
            if constraint := self.runner.constraint:
                params = constraint.sampling(self.chat, self.transcript.tokens, params)
            params = replace(
                params,
                max_tokens=min(params.max_tokens, room),
                prompt_routes=self.transcript.routes,
                images=self.transcript.images,
            )
            try:
                sample = await self.runner.sample(self.transcript.tokens, params)
            except ExceedsCache as full:
                if not self.steps:
                    raise _EnvironmentFailure("error", str(full)) from full
                await self._grade_unfinished(environment)
                return "truncated", "token_limit"
            self.text = self.chat.turn_text(self.transcript.tokens, sample.tokens, params.stop, self.runner.keep_stop)
            context = tuple(self.transcript.tokens)
            self.transcript.act(sample)
            version = max(sample.versions, default=0)
            finished = sample.finish == "stop"
            action = Action(self.text, sample.tokens, finished, self.chat.response_format, version, context)
            async with self._environment_call("The environment's step", self.deadline):
                step = await environment.step(action)
                self.steps.append(step)
                self.transcript.reward_last_turn(step.reward)
                if not action.finished and len(sample.tokens) < params.max_tokens:
                    return "truncated", "token_limit"
                if not action.finished:
                    return "truncated", self.runner.reason_when_full if room < self.params.max_tokens else "length"
                if step.observation is None:
                    return "completed", step.reason
                if not (flooded := overlong(self.chat, step.observation, self.runner.most_tokens)):
                    self._observe(read_images(step.observation), sample.tokens)
            out_of_turns = len(self.steps) >= self.runner.max_turns
            if out_of_turns or flooded or len(self.transcript.tokens) >= self.runner.most_tokens:
                await self._grade_unfinished(environment)
                return "truncated", "turn_limit" if out_of_turns else self.runner.reason_when_full
            if self.on_turn:
                self.on_turn(self._result("completed", "ongoing"))

    def _observe(self, observation: str | list[Message], turn: list[int]) -> None:
        tokens = self.chat.encode_reply(observation, turn, self.history, self.tools)
        self.transcript.observe(tokens, images_in(observation))
        self.history += [{"role": "assistant", "content": self.text}, *as_messages(observation)]

    async def _grade_unfinished(self, environment: Guarded) -> None:
        async with self._environment_call("Grading", self.deadline):
            last = await environment.cut_short()
        if last is not None:
            self.steps.append(last)
            self.transcript.reward_last_turn(_total([step.reward for step in self.steps[-2:]]))

    async def _close(self, environment: Guarded) -> None:
        try:
            async with self._environment_call("Closing the environment"):
                await environment.close()
        except _EnvironmentFailure as failure:
            log.warning("%s", failure)

    @contextlib.asynccontextmanager
    async def _environment_call(self, what: str, *outer: asyncio.Timeout) -> AsyncIterator[None]:
        deadline = asyncio.timeout(self.runner.timeout)
        CALL_DEADLINE.set(deadline)
        try:
            async with deadline:
                with calling_users_code(deadline, *outer):
                    yield
        except Displaced:
            raise
        except (*FAULTS, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():  # Not the environment's own, but meant for us.
                raise
            if deadline.expired():
                raise _EnvironmentFailure(
                    "timeout", f"{what} took over {self.runner.timeout:g} s{raised_at(error)}."
                ) from error
            raise _EnvironmentFailure("error", f"{what} raised {describe(error)}") from error

    def _result(self, status: Status, reason: str, error: str | None = None) -> Trajectory:
        several_turns = len(self.transcript.turns) > 1
        parts = {name for step in self.steps for name in step.rewards}
        counted = {name for step in self.steps for name in step.counts}
        return self.transcript.trajectory(
            group=self.group,
            episode=self.index,
            reward=None if status == "failed" else _total([step.reward for step in self.steps]),
            rewards={name: _total([step.rewards.get(name, 0.0) for step in self.steps]) for name in sorted(parts)},
            counts={name: sum(int(step.counts.get(name, 0)) for step in self.steps) for name in sorted(counted)},
            notes={name: str(note) for step in self.steps for name, note in step.notes.items()},
            temperature=self.params.temperature or 1.0,
            status=status,
            reason=reason,
            error=error or next((shortened(step.error) for step in self.steps if step.error), None),
            row=self.task.row,
            source=self.task.source,
            prompt=without_images(self.prompt),
            completion=self.chat.answer_text(self.transcript.answer_tokens()) if several_turns else self.text,
        )


def _total(rewards: list[float | None]) -> float | None:
    known = [float(reward) for reward in rewards if reward is not None]
    return float(sum(known)) if len(known) == len(rewards) else None
