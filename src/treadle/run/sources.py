"""Where a run's rows come from, in training or in an evaluation. Each source has its own reward and environment."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from treadle.rewards import Grader, RewardConfig
from treadle.rollout.environment import EnvironmentFactory
from treadle.rollout.episode import Driver, Player
from treadle.types import Task, Trajectory


@dataclass(frozen=True)
class Source:
    tasks: list[Task]
    grader: Grader | None
    environment: EnvironmentFactory | Driver
    reward: RewardConfig | None = None
    weight: float = 1.0


@dataclass(frozen=True)
class BySource:
    """A `Driver` that plays each task in its own source's environment."""

    source_of: Callable[[Task], Source]

    async def play(self, player: Player, task: Task, group: str, episode: int, seed: int) -> list[Trajectory]:
        return await replace(player, environment=self.source_of(task).environment).play(task, group, episode, seed)
