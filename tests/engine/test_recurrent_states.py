"""The prefix cache of a model with recurrent layers, which can go on only from a snapshot."""

from dataclasses import replace

import families
import numpy as np
import pytest
import tiny
from engines import inner_nodes

import treadle
from treadle import EngineConfig, LoraConfig, SamplingParams, TreadleError
from treadle.engine.core import Engine
from treadle.engine.request import Request

PARAMS = SamplingParams(n=2, max_tokens=6, seed=0, stop_ids=())
SYSTEM = tiny.random_tokens(50)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = families.make(tmp_path_factory.mktemp("model"), "qwen3.5 with experts")
    return treadle.load_model(folder, device="cpu", deterministic=True)


def finish(engine, *requests):
    requests = [Request(prompt, params, engine.store._chat) for prompt, params in requests]
    for request in requests:
        engine.add(request)
    while engine.busy:
        engine.step()
    return [sample for request in requests for sample in request.future.result()]


def bits(samples):
    return [(sample.tokens, sample.logprobs, sample.routes.tolist()) for sample in samples]


def slots_in_mb(model, slots):
    return (slots + 0.5) * Engine(model, EngineConfig()).store.states.slot_bytes / 2**20


def test_prompts_with_one_start_read_it_twice_at_most(model):
    engine, prompts = Engine(model, EngineConfig()), [[*SYSTEM, *[10 + index] * 5] for index in range(6)]
    samples = finish(engine, *((prompt, PARAMS) for prompt in prompts))
    nodes = sum(len(inner_nodes(samples[at : at + PARAMS.n])) for at in range(0, len(samples), PARAMS.n))
    assert engine.computed_tokens == 2 * len(SYSTEM) + len(prompts) * 5 + nodes
    assert bits(samples) == bits(each for p in prompts for each in finish(Engine(model, EngineConfig()), (p, PARAMS)))


@pytest.mark.parametrize("seed", range(6))
def test_no_shortage_of_slots_or_pages_changes_a_sample(model, seed):
    random = np.random.default_rng(seed)
    page_mb = Engine(model, EngineConfig()).store.page_bytes / 2**20
    config = EngineConfig(
        state_mb=slots_in_mb(model, [1, 2, 3, 5, 8, 20][seed]),
        cache_mb=page_mb * random.integers(8, 14),
        prefill_tokens=int(random.integers(3, 60)),
    )
    tight, prompts = Engine(model, config), [SYSTEM[:1], SYSTEM[:40], SYSTEM]
    for _ in range(3):
        requests = [(prompt, replace(PARAMS, max_tokens=int(random.integers(1, 20)))) for prompt in prompts]
        samples = finish(tight, *requests)
        assert bits(samples) == bits(finish(Engine(model, EngineConfig()), *requests))
        prompts = [[*prompt, *sample.tokens, 7] for prompt, sample in zip(prompts, samples[::2], strict=True)]
    assert tight.store.states.size <= tight.store.states.slots == tight.cache.slots.available


def test_new_weights_drop_the_snapshots_and_leave_an_answer_its_state(model):
    weights = tiny.disturb(treadle.LocalLearner(model, LoraConfig(rank=2)), 0.2).publish(1)
    engine, fresh = Engine(model, EngineConfig()), Engine(model, EngineConfig())
    engine.add(under_way := Request(SYSTEM, PARAMS, model.chat))
    for _ in range(4):
        engine.step()
    for each in (engine, fresh):
        each.update_weights(weights)
    assert bits(finish(engine, (SYSTEM, PARAMS))) == bits(finish(fresh, (SYSTEM, PARAMS)))
    assert [sample.versions for sample in under_way.future.result()] == [[0, 0, 0, 1, 1, 1]] * 2


def test_the_same_tokens_through_other_experts_have_another_state(model):
    engine = Engine(model, EngineConfig())
    (first, _) = finish(engine, (SYSTEM, PARAMS))
    rerouted = replace(PARAMS, prompt_routes=(first.routes[:45] + (np.arange(45) == 40)[:, None, None]) % 5)
    assert bits(finish(engine, (SYSTEM, rerouted))) == bits(finish(Engine(model, EngineConfig()), (SYSTEM, rerouted)))


def test_a_budget_for_states_that_cannot_be_used_is_refused(model, tiny_model):
    with pytest.raises(TreadleError, match=r"exceeds engine\.state_mb\. Raise that to 1"):
        Engine(model, EngineConfig(state_mb=slots_in_mb(model, 0)))
    with pytest.raises(TreadleError, match="has no recurrent layers"):
        Engine(tiny_model, EngineConfig(state_mb=1))
