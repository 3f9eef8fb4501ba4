"""The environment that pairs a prompt with a grader, for people who write their own loop."""

from treadle.errors import TreadleError
from treadle.rewards import Grader
from treadle.rollout.attempts import AttemptRecorder
from treadle.rollout.environment import Action, Opening, PromptEnvironment, Step, add_grade
from treadle.types import Task
from treadle.usercode.deadline import stop_clock


class SingleTurn(PromptEnvironment):
    """The task's prompt, one answer, and its grade."""

    def __init__(self, task: Task, grader: Grader) -> None:
        super().__init__(task)
        self._grader: Grader | None = grader

    async def step(self, action: Action) -> Step:
        if self._grader is None:
            return Step()
        if names := self._grader.group_rewards:
            raise TreadleError(
                f"The reward {names[0]!r} grades a whole group at once, and SingleTurn.step sees one answer. Give "
                "SingleTurn itself to a Collector, or call Grader.grade_group."
            )
        recorder = AttemptRecorder(self._task, Opening(self._task.prompt, self._task.tools))
        recorder.add_turn(action, Step())
        stop_clock()  # Rewards have deadlines of their own.
        (grade,) = await self._grader.grade_attempts([recorder.attempt(action.finished)])
        return add_grade(Step(), grade)


def take_grader(environment: object) -> Grader | None:
    """Leaves a `SingleTurn`'s grading to the grading stage, unless a subclass's own `step` may read the reward."""
    if not isinstance(environment, SingleTurn) or type(environment).step is not SingleTurn.step:
        return None
    grader = environment._grader
    environment._grader = None
    return grader
