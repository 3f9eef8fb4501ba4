"""Where a run's rows come from, in training or in an evaluation. Each source has its own reward and environment."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from treadle.inputs.constraints import RowConstraints
from treadle.rewards import Grader, RewardConfig
from treadle.rollout.environment import EnvironmentFactory
from treadle.rollout.episode import Driver, EpisodeRunner
from treadle.types import Task, Trajectory


@dataclass(frozen=True)
class Source:
    tasks: list[Task]
    grader: Grader | None
    environment: EnvironmentFactory | Driver
    reward: RewardConfig | None = None
    weight: float = 1.0
    constraints: RowConstraints | None = None

    def runner_for(self, task: Task, runner: EpisodeRunner) -> EpisodeRunner:
        constraint = self.constraints.of(task) if self.constraints else None
        return replace(runner, environment=self.environment, constraint=constraint)


@dataclass(frozen=True)
class BySource:
    """A `Driver` that plays each task in its own source's environment, and under its constraint."""

    source_of: Callable[[Task], Source]

    async def play(self, runner: EpisodeRunner, task: Task, group: str, episode: int, seed: int) -> list[Trajectory]:
        return await self.source_of(task).runner_for(task, runner).play(task, group, episode, seed)
