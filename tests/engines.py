"""Drives either engine one step at a time."""

from dataclasses import replace

import numpy as np

from treadle import EngineConfig
from treadle.engine.core import Engine
from treadle.engine.request import Request
from treadle.engine.static_batching import StaticBatchEngine
from treadle.model.hf.decoder import HfModel


def new_engine(model, weights=None, **config):
    limits = EngineConfig(**config)
    engine = StaticBatchEngine(model.decoder, limits) if isinstance(model.decoder, HfModel) else Engine(model, limits)
    if weights:
        engine.update_weights(weights)
    return engine


def submit(engine, model, prompt, params, on_token=None, scope=""):
    request = Request(prompt, params, model.chat, on_token, scope)
    engine.check(request)
    engine.add(request)
    return request.future


def finish(engine, *futures):
    while engine.busy:
        engine.step()
    return [sample for future in futures for sample in future.result(0)]


def alone(model, prompt, group, weights=None):
    """Each answer from an engine of its own."""
    samples = []
    for params in group:
        for index in range(params.first_index, params.first_index + params.n):
            engine = new_engine(model, weights)
            samples += finish(engine, submit(engine, model, prompt, replace(params, n=1, first_index=index)))
    return samples


def inner_nodes(samples):
    """The distinct starts of answers that another token follows. The model reads the last token of each, once."""
    return {tuple(sample.tokens[:length]) for sample in samples for length in range(1, len(sample.tokens))}


def assert_same(samples, expected):
    for got, wanted in zip(samples, expected, strict=True):
        for name in ("tokens", "finish", "versions", "allowed", "routes", "kept"):
            np.testing.assert_equal(getattr(got, name), getattr(wanted, name))
        np.testing.assert_allclose(got.logprobs, wanted.logprobs, atol=1e-3)
        for own, other in zip(got.top_logprobs or [], wanted.top_logprobs or [], strict=True):
            np.testing.assert_allclose(own, other, atol=1e-3)
