import asyncio
from functools import partial

import numpy as np
import pytest
import tiny

import treadle
from treadle import Sample, SamplingParams, Step, Task
from treadle.chat import Chat
from treadle.rollout.episode import EpisodeRunner

pytestmark = pytest.mark.quick


def play(environment, sampler, params=None, **limits):
    runner = EpisodeRunner(environment, sampler, params or SamplingParams(max_tokens=6), **limits)
    return asyncio.run(runner.play(Task("hi", "there"), "g", 0, seed=1))[0]


class Scripted:
    """A sampler that says what it is told to."""

    def __init__(self, chat, *turns):
        self.chat, self.turns, self.prompts = chat, list(turns), []

    async def sample(self, prompt, params):
        self.prompts.append(list(prompt))
        tokens = self.turns.pop(0)
        logprobs = [-0.5 - index for index in range(len(tokens))]
        return [Sample(tokens=tokens, logprobs=logprobs, versions=[0] * len(tokens), finish="stop")]


class Echo:
    def __init__(self, task, turns=2, fault=None):
        self.task, self.turns, self.fault = task, turns, fault

    async def reset(self):
        return self.task.prompt

    async def step(self, action):
        self.turns -= 1
        if self.fault:
            return await self.fault()
        return Step(reward=0.25, observation=action.text if self.turns else None)

    async def close(self):
        Echo.closed = True


@pytest.mark.parametrize("stop", [tiny.END, tiny.TURN_END], ids=["the pad id", "the second stop id"])
def test_any_stop_id_finishes_the_answer_and_is_trained(stop, tmp_path):
    def say_stop(model):
        model.model.embed_tokens.weight[:, 0] = 50
        model.lm_head.weight[stop, 0] = 50

    sampler = treadle.NativeSampler(treadle.load_model(tiny.make_model(tmp_path, edit=say_stop)))
    with treadle.Grader("exact") as grader:
        trajectory = play(partial(treadle.SingleTurn, grader=grader), sampler)
    prompt = sampler.chat.encode("hi")
    assert tiny.TURN_END in prompt  # A mask that went by ids would trip over it.
    assert (trajectory.status, trajectory.completion) == ("completed", "")
    assert trajectory.tokens.tolist() == [*prompt, stop]
    assert trajectory.mask.tolist() == [False] * len(prompt) + [True]


def test_sampled_ids_are_never_tokenized_again(tiny_model):
    chat = tiny_model.chat
    split = chat.encode_text("a") + chat.encode_text("b")
    assert len(chat.encode_text("ab")) == 1
    sampler = Scripted(chat, [*split, tiny.TURN_END], [9, tiny.END])
    trajectory, start = play(Echo, sampler), len(chat.encode("hi"))
    assert sampler.prompts[1][start : start + 2] == split
    assert trajectory.tokens[trajectory.mask].tolist() == [*split, tiny.TURN_END, 9, tiny.END]
    assert trajectory.logprobs[trajectory.mask].tolist() == [-0.5, -1.5, -2.5, -0.5, -1.5]
    assert (trajectory.reward, [turn.reward for turn in trajectory.turns]) == (0.5, [0.25, 0.25])


def test_several_turns_score_as_they_were_sampled(tiny_model):
    params = SamplingParams(max_tokens=100, stop_ids=tuple(range(3, 40)), temperature=0.8)
    trajectory = play(partial(Echo, turns=9), treadle.NativeSampler(tiny_model), params, max_turns=4)
    assert (len(trajectory.turns), trajectory.status, trajectory.reason) == (4, "truncated", "turn_limit")
    (scored,) = treadle.LocalLearner(tiny_model).forward(treadle.Algorithm().rows([trajectory])).logprobs
    np.testing.assert_allclose(scored, trajectory.logprobs, atol=2e-5)


async def crash():
    raise OSError("the tool is gone")


async def cancel_itself():
    raise asyncio.CancelledError


async def cheat():
    return Step(reward=float("nan"))


@pytest.mark.parametrize(
    ("fault", "reason", "error"),
    [
        (crash, "error", "the tool is gone"),
        (partial(asyncio.sleep, 60), "timeout", "0.2 s"),
        (cheat, "error", "finite"),
        (cancel_itself, "error", "Cancelled"),
    ],
)
def test_a_failing_environment_gives_a_masked_trajectory_and_is_closed(tiny_model, fault, reason, error):
    Echo.closed = False
    trajectory = play(partial(Echo, fault=fault), Scripted(tiny_model.chat, [9, tiny.END]), timeout=0.2)
    assert (trajectory.status, trajectory.reason, trajectory.reward) == ("failed", reason, None)
    assert error in trajectory.error
    assert Echo.closed and not trajectory.mask.any()


def test_reasoning_that_the_template_opened_earns_nothing_until_it_closes(tmp_path):
    chat = Chat(tiny.make_model(tmp_path, template=tiny.TEMPLATE + "<think>\n"))
    with treadle.Grader("math") as grader:
        for text, reward in (("Maybe \\boxed{18}, but", 0), ("Hm.</think> \\boxed{18}", 1)):
            runner = EpisodeRunner(
                partial(treadle.SingleTurn, grader=grader), Scripted(chat, chat.encode_text(text)), SamplingParams()
            )
            assert asyncio.run(runner.play(Task("q", "18"), "g", 0, seed=0))[0].reward == reward


def test_a_grader_reads_up_to_the_stop_string_and_is_not_timed_as_the_environment(tiny_model):
    async def slow(completion, answer):
        await asyncio.sleep(0.3)
        return completion == answer

    sampler = Scripted(tiny_model.chat, tiny_model.chat.encode_text("there\nQ:"))
    with treadle.Grader(slow) as grader:
        trajectory = play(
            partial(treadle.SingleTurn, grader=grader), sampler, SamplingParams(stop=("\nQ:",)), timeout=0.1
        )
    assert (trajectory.reward, trajectory.completion, trajectory.mask.sum()) == (1, "there", 8)
