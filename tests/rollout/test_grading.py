"""The grading stage: what is graded as it ends, and what waits for its group."""

import asyncio
from functools import partial

import pytest
from scripted import Scripted

import treadle
from treadle import Action, SamplingParams, Step, Task, TreadleError
from treadle.rollout.episode import EpisodeRunner
from treadle.rollout.grading import GroupBarrier, UngradedEpisode, grade_group


class Paid:
    """Gives the reward that its row names."""

    def __init__(self, task, log):
        self.task, self.log = task, log

    async def reset(self):
        return "hi"

    async def step(self, action):
        return Step(reward=self.task.columns["pay"])

    async def close(self):
        self.log.append("closed")


def size_of_group(completions):
    return [len(completions)] * len(completions)


def roll_out(chat, grader, pay, log):
    sampler = Scripted(chat, lambda *_: "a")
    runner = EpisodeRunner(partial(Paid, log=log), sampler, SamplingParams(), grader=grader)
    return asyncio.run(runner.rollout(Task("hi", columns={"pay": pay}), "g", 0, 0))


def test_a_reward_for_one_answer_grades_it_before_its_environment_closes(tiny_model):
    log = []
    with treadle.Grader(lambda completion: log.append("graded") or 2) as grader:
        (trajectory,) = roll_out(tiny_model.chat, grader, 0.5, log)
    assert log == ["graded", "closed"]
    assert (trajectory.reward, trajectory.turns[-1].reward) == (2.5, 2.5)


def test_a_group_is_graded_together_without_the_episodes_that_can_have_no_reward(tiny_model):
    with treadle.Grader(size_of_group) as grader:
        episodes = [roll_out(tiny_model.chat, grader, pay, []) for pay in (0.5, None, 0.25)]
        assert [isinstance(episode, UngradedEpisode) for episode in episodes] == [True, False, True]
        graded = asyncio.run(grade_group(episodes))
    assert [trajectory.reward for (trajectory,) in graded] == [2.5, None, 2.25]


def test_only_ungraded_episodes_wait_at_the_barrier(tiny_model):
    async def arrive(first, second, third):
        barrier = GroupBarrier(3)
        waiting = asyncio.create_task(barrier.graded(2, first))
        assert await barrier.graded(1, second) is second
        return await asyncio.gather(waiting, barrier.graded(0, third))

    with treadle.Grader(lambda completions: [10, 20]) as grader:
        episodes = [roll_out(tiny_model.chat, grader, pay, []) for pay in (1, None, 2)]
        assert [trajectory.reward for (trajectory,) in asyncio.run(arrive(*episodes))] == [21, 12]


def test_a_subclass_of_single_turn_sees_the_real_grade_or_a_refusal(tiny_model):
    class Doubled(treadle.SingleTurn):
        async def step(self, action):
            return Step(reward=2 * (await super().step(action)).reward)

    sampler = Scripted(tiny_model.chat, lambda *_: "a")
    with treadle.Grader(lambda completion: 3) as grader:
        runner = EpisodeRunner(partial(Doubled, grader=grader), sampler, SamplingParams())
        assert asyncio.run(runner.play(Task("hi"), "g", 0, 0))[0].reward == 6
    with treadle.Grader(size_of_group) as grader, pytest.raises(TreadleError, match="grades a whole group"):
        asyncio.run(Doubled(Task("hi"), grader).step(Action("a", [1], True)))


def test_a_sum_that_overflows_is_no_grade():
    with treadle.Grader({"huge": {"use": lambda completion: 1e308, "weight": 10}}) as grader:
        grade = asyncio.run(grader.grade("a", Task("hi")))
    assert (grade.reward, grade.error) == (None, "the weighted sum is inf, which is not finite")
