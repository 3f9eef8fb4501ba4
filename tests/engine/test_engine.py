"""The native engine's scheduling and cache, one step at a time."""

import random

import numpy as np
import pytest
import tiny
import torch

import treadle
from treadle import EngineConfig, SamplingParams, TreadleError
from treadle.engine.core import Engine
from treadle.engine.request import Request
from treadle.engine.sampling import draw, uniforms
from treadle.ops import Ops

PAGE_MB = 2 * 2 * 16 * 2 * 16 * 4 / 2**20


def submit(engine, model, prompt, **params):
    request = Request(prompt, SamplingParams(**{"seed": 0, "stop_ids": (), **params}), model.chat)
    engine.check(request)
    engine.add(request)
    return request.future


def finish(engine):
    while engine.busy:
        engine.step()
    assert engine.cache.pool.available == engine.cache.pool.size


@pytest.mark.parametrize("seed", range(8))
def test_a_small_cache_and_odd_batches_change_nothing(tiny_model, seed):
    generator = random.Random(seed)
    stem = tiny.random_tokens(70, seed)
    requests = [
        (
            stem[: generator.randrange(70)] + tiny.random_tokens(generator.randrange(1, 20), index % 5),
            {"n": generator.randint(1, 4), "max_tokens": generator.randrange(60), "prompt_logprobs": index % 4 == 0},
        )
        for index in range(14)
    ]
    limits = {"max_sequences": generator.choice([6, 50]), "prefill_tokens": generator.choice([1, 7, 100])}
    tight, futures = Engine(tiny_model, EngineConfig(cache_mb=11 * PAGE_MB, **limits)), []
    for _ in range(2000):  # Answers used to be short, so too many of these start.
        tight.scheduler.forecast.record(1, stopped=True)
    for prompt, params in requests:
        futures.append(submit(tight, tiny_model, prompt, **params))
        for _ in range(generator.randrange(4)):
            tight.step()
    finish(tight)
    assert tight.scheduler.preemptions > 0
    assert sum(layer.nbytes for layer in tight.store.layers) <= 11 * PAGE_MB * 2**20
    for (prompt, params), future in zip(requests, futures, strict=True):
        alone = Engine(tiny_model, EngineConfig(max_sequences=1))
        expected = submit(alone, tiny_model, prompt, **params)
        finish(alone)
        for got, wanted in zip(future.result(), expected.result(), strict=True):
            assert got.tokens == wanted.tokens
            np.testing.assert_allclose(got.logprobs, wanted.logprobs, atol=2e-5)
            np.testing.assert_allclose(got.prompt_logprobs or [], wanted.prompt_logprobs or [], atol=2e-5)


def test_a_shared_prefix_is_computed_once(tiny_model):
    engine, system = Engine(tiny_model, EngineConfig()), tiny.random_tokens(37)
    for _ in range(8):
        for question in ([10] * 13, [11] * 13):
            submit(engine, tiny_model, system + question, max_tokens=1)
    finish(engine)
    assert engine.computed_tokens == 37 + 2 * 13


def test_a_later_turn_computes_only_what_is_new(tiny_model):
    engine, histories = Engine(tiny_model, EngineConfig()), [tiny.random_tokens(32)] * 3
    for turn in range(5):
        before = engine.computed_tokens
        futures = [submit(engine, tiny_model, h, max_tokens=11, first_index=i) for i, h in enumerate(histories)]
        finish(engine)
        assert turn == 0 or engine.computed_tokens - before == 3 * (11 + 3)
        histories = [h + future.result()[0].tokens + [7, 8, 9] for h, future in zip(histories, futures, strict=True)]


def test_cancelling_frees_the_batch_and_the_cache(tiny_model):
    engine = Engine(tiny_model, EngineConfig(max_sequences=2))
    cancelled, kept = (submit(engine, tiny_model, [5, index], n=3, max_tokens=400 // 100**index) for index in (0, 1))
    engine.step()
    cancelled.cancel()
    finish(engine)
    assert [len(sample.tokens) for sample in kept.result()] == [4, 4, 4]
    assert engine.computed_tokens < 25


def test_a_request_that_can_never_fit_names_the_setting(tiny_model):
    with pytest.raises(TreadleError, match=r"Raise engine.cache_mb"):
        submit(Engine(tiny_model, EngineConfig(cache_mb=2 * PAGE_MB)), tiny_model, [5] * 20, max_tokens=13)


def test_a_cache_in_sleep_mode_is_sized_by_what_is_free_at_its_first_request(tiny_model, monkeypatch):
    engine = Engine(tiny_model, EngineConfig(), sleep_mode=True)
    monkeypatch.setattr("treadle.engine.cache.store.free_memory", lambda _: 40 * PAGE_MB * 2**20)
    submit(engine, tiny_model, [5], max_tokens=1)
    assert engine.cache.pool.size == 10


def test_an_answer_carries_on_through_an_update_within_its_budget(tiny_model):
    engine, learner = Engine(tiny_model, EngineConfig(prefill_tokens=4)), tiny.disturb(treadle.LocalLearner(tiny_model))
    undisturbed = treadle.NativeSampler(tiny_model).submit([5, 6], SamplingParams(max_tokens=16, seed=0, stop_ids=()))
    answering = submit(engine, tiny_model, [5, 6], max_tokens=16)
    reading = submit(engine, tiny_model, prompt := tiny.random_tokens(90), max_tokens=4)
    for _ in range(10):
        engine.step()
    engine.update_weights(learner.publish(1))
    finish(engine)
    (sample,), (old,), (late,) = answering.result(), undisturbed.result(), reading.result()
    assert (sample.versions, sample.finish) == ([0] * 10 + [1] * 6, "length")
    assert sample.tokens[:10] == old.tokens[:10]
    np.testing.assert_allclose(sample.logprobs[:10], old.logprobs[:10], atol=2e-5)
    # A prompt that was half read starts again, since its answer claims the new version alone.
    np.testing.assert_allclose(
        late.logprobs, learner.forward([tiny.row(prompt, late.tokens)]).logprobs[0][90:], atol=2e-5
    )


def test_a_failed_step_fails_its_requests_and_the_sampler_goes_on(tiny_model, monkeypatch):
    sampler = treadle.NativeSampler(tiny_model)
    with monkeypatch.context() as patch:
        patch.setattr("treadle.engine.core.run_step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
        with pytest.raises(TreadleError, match=r"Out of memory while sampling. Lower engine.cache_mb"):
            sampler.submit([5], SamplingParams()).result()
    assert sampler.submit([5], SamplingParams(max_tokens=1)).result()[0].tokens


def draws(probabilities, count=20_000, **params):
    logits = torch.tensor(probabilities).log().repeat(count, 1)
    return draw(Ops(), logits, 1.0, [SamplingParams(**params)] * count, uniforms([7] * count, range(count)))


def test_draws_follow_the_distribution_across_blocks():
    probabilities = np.zeros(700, np.float32)
    probabilities[[0, 255, 256, 300, 699]] = [0.1, 0.2, 0.3, 0.15, 0.25]
    tokens, logprobs = draws(probabilities)
    np.testing.assert_allclose(np.bincount(tokens, minlength=700) / len(tokens), probabilities, atol=0.01)
    np.testing.assert_allclose(logprobs.exp(), probabilities[tokens], rtol=1e-5)


def test_a_log_prob_is_that_of_the_tempered_distribution():
    tokens, logprobs = draws(np.exp(np.float32([2, 0])), 50, temperature=0.5)
    assert logprobs[tokens == 0].mean() == pytest.approx(-0.0181, abs=1e-4)


@pytest.mark.parametrize("truncation", [{"top_k": 2}, {"top_p": 0.7}, {"top_k": 9, "top_p": 0.6}])
def test_truncated_logprobs_are_normalised_over_what_was_kept(truncation):
    tokens, logprobs = draws([0.2, 0.5, 0.3], **truncation)
    np.testing.assert_allclose(np.bincount(tokens) / len(tokens), [0, 0.625, 0.375], atol=0.01)
    np.testing.assert_allclose(logprobs.exp(), np.array([0, 0.625, 0.375])[tokens], rtol=1e-5)
