"""One session that a real server and its recording must both get right."""

import asyncio
from contextlib import closing

import numpy as np
import pytest
import tiny

import treadle
from treadle import LoraConfig, SamplingParams, TreadleError
from treadle.vllm.config import VllmConfig
from treadle.vllm.sampler import VllmSampler

PROMPT = tiny.random_tokens(300)
"""Longer than two of vLLM's cache blocks, so that a stale prefix would show."""


def draw(sampler, prompt=PROMPT, **changes):
    settings = {"max_tokens": 6, "seed": 5, "stop_ids": (), "temperature": 0.7} | changes
    return asyncio.run(sampler.sample(prompt, SamplingParams(**settings)))


def assert_drawn_by(learner, sample, version, prompt=PROMPT):
    scored = learner.forward([tiny.row(prompt, sample.tokens, temperature=0.7)]).logprobs[0][len(prompt) :]
    np.testing.assert_allclose(sample.logprobs, scored, atol=1e-4)
    assert set(sample.versions) == {version}


def run_session(url, model):
    with closing(VllmSampler(model.chat, VllmConfig(urls=(url,)), lora_rank=4)) as sampler:
        assert (sampler.dtype, sampler.healthy()) == ("float32", True)
        whole = draw(sampler, n=3)
        assert len({tuple(sample.tokens) for sample in whole}) == 3
        assert_drawn_by(treadle.LocalLearner(model), whole[0], 0)
        (last,) = draw(sampler, first_index=2)
        assert (last.tokens, last.cached_tokens) == (whole[2].tokens, 256)
        (stopped,) = draw(sampler, stop_ids=(whole[0].tokens[0],), top_logprobs=2)
        assert (stopped.tokens, stopped.finish, np.shape(stopped.top_logprobs)) == (
            whole[0].tokens[:1],
            "stop",
            (1, 2, 2),
        )
        with pytest.raises(TreadleError, match="greater than max allowed"):
            draw(sampler, [5], top_logprobs=257)
        for rank, versions in ((4, (1, 2)), (0, (3, 4))):
            learner = treadle.LocalLearner(model, LoraConfig(rank=rank))
            for version in versions:
                sampler.update_weights(tiny.disturb(learner).publish(version))
                (sample,) = draw(sampler)
                assert_drawn_by(learner, sample, version)
                assert sample.cached_tokens == 0
