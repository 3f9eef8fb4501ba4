"""Plays one episode."""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace

from treadle.errors import TreadleError
from treadle.rollout.config import RolloutConfig
from treadle.rollout.environment import CALL_DEADLINE, Action, Environment, EnvironmentFactory, Opening, Step
from treadle.rollout.transcript import Transcript
from treadle.types import Message, Sample, Sampler, SamplingParams, Status, Task, Trajectory

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 0.5

OnTurn = Callable[[Trajectory], None] | None
"""Called with the episode so far, after each turn that another will follow."""


class _EnvironmentFailure(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.reason = reason


@dataclass(frozen=True)
class Player:
    """A sampler, a kind of environment and the limits on their episodes."""

    environment: EnvironmentFactory
    sampler: Sampler
    params: SamplingParams
    timeout: float = 600.0
    max_turns: int = 32
    retries: int = 0

    @classmethod
    def from_config(cls, config: RolloutConfig, environment: EnvironmentFactory, sampler: Sampler) -> "Player":
        return cls(environment, sampler, config.sampling(), config.timeout, config.max_turns, config.retries)

    async def play(self, task: Task, group: str, episode: int, seed: int, on_turn: OnTurn = None) -> Trajectory:
        """An environment that fails gives a failed trajectory. A sampler that fails raises, since all would."""
        return await _Episode(self, task, group, episode, seed, on_turn).run()

    async def sample(self, prompt: list[int], params: SamplingParams) -> Sample:
        for attempt in range(self.retries):
            try:
                return (await self.sampler.sample(prompt, params))[0]
            except (ConnectionError, TimeoutError) as error:
                log.warning("The sampler failed (%s: %s). Trying again.", type(error).__name__, error)
                await asyncio.sleep(FIRST_RETRY_SECONDS * 2**attempt)
        return (await self.sampler.sample(prompt, params))[0]


class _Episode:
    def __init__(self, player: Player, task: Task, group: str, index: int, seed: int, on_turn: OnTurn) -> None:
        self.on_turn = on_turn
        self.player, self.task, self.group, self.index = player, task, group, index
        self.params = replace(player.params, n=1, seed=seed, first_index=index)
        self.chat, self.transcript = player.sampler.chat, Transcript(player.sampler.chat.routing)
        self.prompt: str | list[Message] = task.prompt
        self.steps: list[Step] = []
        self.text = ""

    async def run(self) -> Trajectory:
        environment = None
        try:
            async with self._environment_call("The environment's set-up"):
                environment = self.player.environment(self.task)
                self._open(await environment.reset())
            return self._result(*await self._take_turns(environment))
        except _EnvironmentFailure as failure:
            return self._result("failed", failure.reason, str(failure))
        finally:
            if environment is not None:
                await self._close(environment)

    def _open(self, first: str | list[Message] | Opening) -> None:
        opening = first if isinstance(first, Opening) else Opening(first)
        tokens = self.chat.encode(opening.prompt, opening.tools)
        if not 0 < len(tokens) < self.chat.context:
            raise TreadleError(f"the prompt has {len(tokens)} tokens, and the context is {self.chat.context}")
        self.prompt = opening.prompt
        self.transcript.observe(tokens)

    async def _take_turns(self, environment: Environment) -> tuple[Status, str]:
        for _ in range(self.player.max_turns):
            params = replace(self.params, prompt_routes=self.transcript.routes)
            sample = await self.player.sample(self.transcript.tokens, params)
            self.text = self.chat.turn_text(self.transcript.tokens, sample.tokens, self.params.stop)
            self.transcript.act(sample)
            action = Action(self.text, sample.tokens, sample.finish == "stop")
            async with self._environment_call("The environment's step"):
                step = _checked(await environment.step(action))
                self.steps.append(step)
                self.transcript.reward_last_turn(step.reward)
                if not action.finished:
                    return "truncated", "length"
                if step.observation is None:
                    return "completed", "stop"
                self.transcript.observe(self.chat.encode_reply(step.observation, sample.tokens))
            if len(self.transcript.tokens) >= self.chat.context:
                return "truncated", "context"
            if self.on_turn and len(self.steps) < self.player.max_turns:
                self.on_turn(self._result("completed", "ongoing"))
        return "truncated", "turn_limit"

    async def _close(self, environment: Environment) -> None:
        try:
            async with self._environment_call("Closing the environment"):
                await environment.close()
        except _EnvironmentFailure as failure:
            log.warning("%s", failure)

    @contextlib.asynccontextmanager
    async def _environment_call(self, what: str) -> AsyncIterator[None]:
        deadline = asyncio.timeout(self.player.timeout)
        CALL_DEADLINE.set(deadline)
        try:
            async with deadline:
                yield
        except (Exception, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():  # Not the environment's own, but meant for us.
                raise
            if deadline.expired():
                raise _EnvironmentFailure("timeout", f"{what} took over {self.player.timeout:g} s.") from error
            raise _EnvironmentFailure("error", f"{what} raised {type(error).__name__}: {error}") from error

    def _result(self, status: Status, reason: str, error: str | None = None) -> Trajectory:
        several_turns = len(self.transcript.turns) > 1
        parts = {name for step in self.steps for name in step.rewards}
        return self.transcript.trajectory(
            group=self.group,
            episode=self.index,
            reward=None if status == "failed" else _total([step.reward for step in self.steps]),
            rewards={name: _total([step.rewards.get(name, 0.0) for step in self.steps]) for name in sorted(parts)},
            temperature=self.params.temperature or 1.0,
            status=status,
            reason=reason,
            error=error or next((step.error for step in self.steps if step.error), None),
            row=self.task.row,
            prompt=self.prompt,
            completion=self.chat.answer_text(self.transcript.answer_tokens()) if several_turns else self.text,
        )


def _checked(step: Step) -> Step:
    if not isinstance(step, Step):
        raise TypeError(f"step() must return a treadle.Step, not {type(step).__name__}")
    if not all(reward is None or math.isfinite(reward) for reward in (step.reward, *step.rewards.values())):
        raise ValueError(f"a reward is not finite: {step.reward}, {step.rewards}")
    return step


def _total(rewards: list[float | None]) -> float | None:
    known = [reward for reward in rewards if reward is not None]
    return float(sum(known)) if len(known) == len(rewards) else None
