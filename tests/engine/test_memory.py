"""Admission to a cache that is too small for everyone, and sampling on after memory has run out."""

import admission
import numpy as np
import pytest
import tiny
import torch

import treadle
from treadle import EngineConfig, SamplingParams
from treadle.engine import runner
from treadle.engine.forecast import Demand
from treadle.ops.resolving import Resolution, Resolved
from treadle.ops.sdpa import SdpaOps
from treadle.runtime.device import on_device_thread

pytestmark = pytest.mark.quick

PARAMS = SamplingParams(max_tokens=20, n=3, seed=1, stop_ids=(), top_logprobs=2, prompt_logprobs=True)


def test_long_answers_are_seldom_pre_empted_and_take_few_more_steps(monkeypatch):
    earlier, lengths = np.random.default_rng(0).lognormal(np.log(300), 0.7, (2, 96)).astype(int) + 1
    job = {"limit": 1024, "cache_tokens": 10_000, "prompt_tokens": 40}
    informed, steps, _ = admission.simulate(lengths, scheduler=admission.simulate(earlier, **job)[0], **job)
    monkeypatch.setattr(Demand, "add", lambda *_: 0)
    blind, fewest_steps, _ = admission.simulate(lengths, **job)
    assert informed.preemptions < blind.preemptions / 4 and steps < 1.25 * fewest_steps


def test_short_answers_under_a_high_limit_all_start_at_once():
    job, lengths = {"limit": 16384, "cache_tokens": 20_000, "prompt_tokens": 16}, np.arange(128) % 40 + 10
    scheduler, steps, _ = admission.simulate(lengths, scheduler=admission.simulate(lengths, **job)[0], **job)
    assert scheduler.preemptions == 0 and steps < 2 * lengths.max()


def sampled(sampler):
    submit = on_device_thread(lambda: [sampler.submit(tiny.random_tokens(70 + 30 * i, i), PARAMS) for i in range(3)])
    return [sample for future in submit() for sample in future.result()]


def assert_same(got, wanted):
    for own, other in zip(got, wanted, strict=True):
        assert own.tokens == other.tokens and len(own.top_logprobs) == len(own.tokens)
        np.testing.assert_allclose(
            own.logprobs + own.prompt_logprobs, other.logprobs + other.prompt_logprobs, atol=1e-4
        )


@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_sampling_goes_on_with_the_same_tokens_after_memory_runs_out(tiny_folder, backend, monkeypatch, caplog):
    model = treadle.load_model(tiny_folder, device="cpu", backend=backend)
    wanted, draw, calls = sampled(treadle.NativeSampler(model)), runner.draw, []

    def failing(*arguments):
        calls.append(len(arguments[1]))
        return torch.empty(2**60) if len(calls) == 6 else draw(*arguments)

    monkeypatch.setattr(runner, "draw", failing)
    sampler = treadle.NativeSampler(model)
    assert_same(sampled(sampler), wanted)
    assert "Going on with a smaller cache" in caplog.text
    assert backend != "auto" or sampler._engine.cache.pool.size == sampler._engine.store.pages * 3 // 4


def test_the_engine_on_torchs_own_attention(tiny_folder, tiny_model, monkeypatch):
    monkeypatch.setattr("treadle.ops.sdpa.GATHERED_SLOTS", 400)
    model = treadle.load_model(tiny_folder, device="cpu", plain=True)
    model.decoder.ops = Resolved({"prefill": Resolution(SdpaOps())})
    got = sampled(treadle.NativeSampler(model, EngineConfig(prefill_tokens=50)))
    assert_same(got, sampled(treadle.NativeSampler(tiny_model)))
