import asyncio
import contextlib

import pytest

import treadle
from treadle.environments.gateway import Agent
from treadle.rollout.episode import EpisodeRunner
from treadle.types import SamplingParams, Task


@pytest.fixture(scope="module")
def engine(tiny_model):
    with contextlib.closing(treadle.NativeSampler(tiny_model)) as sampler:
        yield sampler


@pytest.fixture
def play(engine):
    """Plays one episode of `program`, and returns its parts."""

    def run(program, sampler=engine, *, params=None, seed=0, grader=None, options=None, limit_reward=None, **limits):
        with Agent(program, grader=grader, options=options, limit_reward=limit_reward) as agent:
            runner = EpisodeRunner(agent, sampler, params or SamplingParams(max_tokens=6, stop_ids=()), **limits)
            return asyncio.run(runner.play(Task("question", "answer", row=3), "g", 1, seed))

    return run
