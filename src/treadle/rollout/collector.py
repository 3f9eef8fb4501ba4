"""Episodes in batches, for people who write their own loop."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Self

from treadle.background import LoopThread
from treadle.rollout.environment import EnvironmentFactory
from treadle.rollout.episode import Player
from treadle.rollout.schedule import Schedule
from treadle.types import Sampler, SamplingParams, Task, Trajectory, Weights


class Collector:
    """An endless iterator, plain or async, over batches of `prompts` x `group_size` trajectories."""

    def __init__(
        self,
        environment: EnvironmentFactory,
        sampler: Sampler,
        tasks: Sequence[Task],
        *,
        prompts: int = 8,
        group_size: int = 8,
        params: SamplingParams | None = None,
        seed: int = 0,
        shuffle: bool = True,
    ) -> None:
        self._player = Player(environment, sampler, params or SamplingParams())
        self._schedule, self._tickets = Schedule(tasks, seed, shuffle), itertools.count()
        self._prompts, self._group_size = prompts, group_size
        self._loop = LoopThread("collector")

    def update_weights(self, weights: Weights) -> None:
        self._player.sampler.update_weights(weights)

    def __iter__(self) -> Iterator[list[Trajectory]]:
        while True:
            yield self._loop.submit(self._batch()).result()

    async def __aiter__(self) -> AsyncIterator[list[Trajectory]]:
        while True:
            yield await self._loop.run(self._batch())

    def close(self) -> None:
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _batch(self) -> list[Trajectory]:
        episodes = [
            self._player.play(self._schedule.task(ticket), str(ticket), episode, self._schedule.seed(ticket))
            for ticket in itertools.islice(self._tickets, self._prompts)
            for episode in range(self._group_size)
        ]
        return await asyncio.gather(*episodes)
