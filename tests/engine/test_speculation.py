"""Guessing tokens changes no sample, and saves steps where answers repeat what is known."""

from dataclasses import replace

import families
import numpy as np
import pytest
import tiny

import treadle
from treadle import EngineConfig, SamplingParams, TreadleError
from treadle.engine.core import Engine
from treadle.engine.request import Request

PROMPT = tiny.random_tokens(20)
PARAMS = SamplingParams(n=2, max_tokens=40, seed=0, stop_ids=())


@pytest.fixture(scope="module", params=["gemma 4", "gpt-oss"])
def model(request, tmp_path_factory):
    return treadle.load_model(families.make(tmp_path_factory.mktemp("model"), request.param), deterministic=True)


def finish(engine, model, params, scope=""):
    engine.add(request := Request(PROMPT, params, model.chat, scope=scope))
    steps = 0
    while engine.busy:
        engine.step()
        steps += 1
    return [(s.tokens, s.logprobs, s.finish, np.asarray(s.routes).tolist()) for s in request.future.result()], steps


@pytest.mark.parametrize("pages", [None, 6])
def test_right_and_wrong_guesses_leave_every_bit_as_it_was(model, pages):
    cache_mb = pages and pages * Engine(model, EngineConfig()).store.page_bytes / 2**20
    guessing, plain = (Engine(model, EngineConfig(speculate=on, cache_mb=cache_mb)) for on in (True, False))
    (((tokens, *_), _), _) = finish(Engine(model, EngineConfig()), model, PARAMS)
    # The same seed at a slightly other temperature follows the last visit's answer for a while, and then leaves it.
    changes = [{}, {"temperature": 1.02}, {"temperature": 0.97}, {"stop_ids": (tokens[25],)}, {"max_tokens": 18}]
    for change in changes:
        assert (
            finish(guessing, model, replace(PARAMS, **change))[0] == finish(plain, model, replace(PARAMS, **change))[0]
        )
    assert 0 < guessing.counts["guessed_right"] < guessing.counts["guessed"]


def test_a_repeated_answer_takes_few_steps_but_only_within_its_scope(model):
    engine = Engine(model, EngineConfig(speculate=True))
    first, again, other = (finish(engine, model, PARAMS, scope)[1] for scope in ("a", "a", "b"))
    assert again <= first / 3 and other == first


def test_it_is_refused_where_a_guess_cannot_be_taken_back(tmp_path, tiny_folder):
    for model in (
        treadle.load_model(families.make(tmp_path, "lfm2")),
        treadle.load_model(tiny_folder, backend="transformers"),
    ):
        with pytest.raises(TreadleError, match=r"engine\.speculate"):
            treadle.NativeSampler(model, EngineConfig(speculate=True))
