"""Constraints in both engines: forced tokens are read and not drawn, and a draw is over the allowed tokens alone."""

import re
from dataclasses import replace

import families
import numpy as np
import pytest
import tiny
from engines import alone, assert_same, finish, new_engine, submit

import treadle
from treadle import LoraConfig, SamplingParams, TreadleError
from treadle.chat import matchers
from treadle.errors import BadGrammar
from treadle.types import Allowed, TokenSet

PROMPT, STOP = tiny.random_tokens(21), 2
# Two forced tokens, a choice, and for those that took 30 three more forced tokens and a second choice.
CHOICES = ((10, 11, 20, 21, 22), (10, 11, 30, 31, 32, 33, 40, 41), (10, 11, 30, 31, 32, 33, 50), (10, 11, 60))
PARAMS = SamplingParams(n=16, choices=CHOICES, stop_ids=(STOP,), seed=1, temperature=3)


@pytest.fixture(scope="module", params=["auto", "transformers"])
def model(request, tiny_folder):
    return treadle.load_model(tiny_folder, device="cpu", backend=request.param)


def expected_logprobs(oracle, sample, temperature=PARAMS.temperature):
    distribution = tiny.oracle_distribution(oracle, PROMPT + sample.tokens, temperature)[len(PROMPT) - 1 :]
    logprobs = []
    for at, token in enumerate(sample.tokens):
        allowed = {(*choice, STOP)[at] for choice in CHOICES if list(choice[:at]) == sample.tokens[:at]}
        logprobs.append(float(distribution[at, token] - distribution[at, list(allowed)].logsumexp(0)))
    return logprobs


def test_only_the_forks_of_the_choices_are_computed_and_drawn(model, tiny_oracle, monkeypatch):
    monkeypatch.setattr(type(model.decoder), "logits", None)  # The whole head is never needed.
    engine = new_engine(model)
    samples = finish(engine, submit(engine, model, PROMPT, PARAMS))
    assert {tuple(sample.tokens) for sample in samples} == {(*choice, STOP) for choice in CHOICES}
    for sample in samples:
        np.testing.assert_allclose(sample.logprobs, expected_logprobs(tiny_oracle, sample), atol=2e-5)
        forced = [len(PROMPT) + at for at, logprob in enumerate(sample.logprobs) if logprob == 0]
        assert sample.allowed.forced() == forced and len(sample.tokens) - len(forced) in (1, 2)
        assert (sample.finish, sample.versions) == ("stop", [0] * len(sample.tokens))
    assert (engine.computed_tokens, engine.counts["passes"]) == (len(PROMPT) + 2 + 4, 2)
    assert_same(samples, alone(model, PROMPT, [PARAMS]))


def test_constrained_and_free_answers_share_a_batch_and_an_adapter_on_the_head(model):
    learner = treadle.LocalLearner(model, LoraConfig(rank=2, targets=("mlp", "lm_head")))
    weights, free = tiny.disturb(learner, 0.1).publish(1), replace(PARAMS, n=2, choices=(), max_tokens=9)
    pattern = replace(free, n=3, grammar="start: /[ab]xyz[0-9]{2}!/", max_tokens=20)
    engine, group = new_engine(model, weights), [replace(PARAMS, n=4), free, pattern, replace(free, adapter=None)]
    samples = finish(engine, *(submit(engine, model, PROMPT, params) for params in group))
    assert_same(samples, alone(model, PROMPT, group, weights))
    assert all(re.fullmatch(r"[ab]xyz\d\d!", model.chat.decode(sample.tokens[:-1])) for sample in samples[6:9])


def test_a_prompt_is_scored_over_the_sets_that_it_was_drawn_from(model):
    engine = new_engine(model, prefill_tokens=5)
    for sample in finish(engine, submit(engine, model, PROMPT, replace(PARAMS, n=3, temperature=1, top_logprobs=2))):
        scoring = SamplingParams(
            max_tokens=0, prompt_logprobs=True, prompt_top_logprobs=2, prompt_allowed=sample.allowed
        )
        (scored,) = finish(engine, submit(engine, model, PROMPT + sample.tokens, scoring))
        np.testing.assert_allclose(scored.prompt_logprobs[len(PROMPT) :], sample.logprobs, atol=2e-5)
        for own, drawn in zip(scored.prompt_top_logprobs[len(PROMPT) :], sample.top_logprobs, strict=True):
            np.testing.assert_allclose(own, drawn, atol=2e-5)
    with pytest.raises(TreadleError, match="token at 1 is not among those allowed"):
        submit(engine, model, [5, 6], replace(scoring, prompt_allowed=Allowed.of([(1, TokenSet.of([7, 8]))])))


def test_top_k_and_top_logprobs_choose_among_the_allowed_and_forced_tokens_stream(model, tiny_oracle):
    engine, streamed = new_engine(model), []
    params = replace(PARAMS, n=4, top_k=2, report_kept=True, top_logprobs=5)
    samples = finish(engine, submit(engine, model, PROMPT, params, lambda *event: streamed.append(event)))
    at_the_fork = tiny.oracle_distribution(tiny_oracle, [*PROMPT, 10, 11], PARAMS.temperature)[-1]
    best = sorted([20, 30, 60], key=lambda token: -at_the_fork[token])[:2]
    for index, sample in enumerate(samples):
        assert sample.top_logprobs[:2] == [[(10, 0.0)], [(11, 0.0)]]
        np.testing.assert_allclose(sample.top_logprobs[2], np.c_[best, at_the_fork[best].log_softmax(0)], atol=2e-5)
        assert sample.kept[:2].tolist() == [[len(PROMPT) + 2, token] for token in sorted(best)]
        assert not set(sample.kept[:, 0]) & set(sample.allowed.forced())
        events = zip(sample.tokens, sample.logprobs, sample.top_logprobs, strict=True)
        assert [event[1:] for event in streamed if event[0] == index] == list(events)


def test_forced_tokens_count_towards_every_kind_of_end(model):
    text = model.chat.tokenizer.encode("abcdef", add_special_tokens=False)
    whole, cut, stopped, empty = (
        alone(model, PROMPT, [replace(PARAMS, n=1, choices=(tuple(text),), **changes)])[0]
        for changes in ({}, {"max_tokens": 2}, {"stop": ("cd",)}, {"max_tokens": 0})
    )
    assert (whole.tokens, whole.finish, whole.versions) == ([*text, STOP], "stop", [0] * (len(text) + 1))
    assert (cut.tokens, cut.finish, empty.tokens) == (text[:2], "length", [])
    assert (model.chat.decode(stopped.tokens), stopped.finish) == ("abcd", "stop")
    assert len(stopped.allowed.positions) == len(stopped.tokens)


def test_forced_tokens_at_the_start_take_the_version_of_the_first_draw(tiny_model):
    weights = tiny.disturb(treadle.LocalLearner(tiny_model)).publish(4)
    engine = new_engine(tiny_model, prefill_tokens=8)
    future = submit(engine, tiny_model, PROMPT, PARAMS)
    engine.step()
    engine.update_weights(weights)
    assert_same(finish(engine, future), alone(tiny_model, PROMPT, [PARAMS], weights))


def test_a_model_with_experts_reads_a_forced_tail_for_its_routes(tmp_path):
    model = treadle.load_model(families.make(tmp_path, "qwen3.5 with experts"), device="cpu")
    engine = new_engine(model)
    for sample in finish(engine, submit(engine, model, PROMPT, replace(PARAMS, n=6))):
        (read,) = alone(model, PROMPT + sample.tokens, [SamplingParams(max_tokens=0)])
        np.testing.assert_equal(sample.routes, read.routes)


def test_a_constraint_that_breaks_midway_fails_only_its_own_request(model, monkeypatch):
    def broken(matcher, token):
        if token != 10 and token != 11:
            raise BadGrammar("It is too complex.")
        consume(matcher, token)

    consume, engine = matchers._ChoiceMatcher._consume, new_engine(model)
    monkeypatch.setattr(matchers._ChoiceMatcher, "_consume", broken)
    failing, free = (submit(engine, model, PROMPT, replace(PARAMS, max_tokens=5, choices=c)) for c in (CHOICES, ()))
    assert len(finish(engine, free)) == PARAMS.n and isinstance(failing.exception(), BadGrammar)
