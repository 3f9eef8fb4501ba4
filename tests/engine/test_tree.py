"""A group's answers are one sequence until they part, and draw what each would draw alone."""

import random
from dataclasses import replace

import families
import numpy as np
import pytest
import tiny
from engines import alone, assert_same, finish, inner_nodes, new_engine, submit

import treadle
from treadle import EngineConfig, LoraConfig, SamplingParams
from treadle.engine.native import sampler_usage
from treadle.runtime.device import on_device_thread

PROMPT = tiny.random_tokens(29)
# So cold that a tiny random model's answers agree for a while, and part at many places.
PARAMS = SamplingParams(max_tokens=12, temperature=0.15, seed=3, stop_ids=())


@pytest.fixture(scope="module", params=["decoder", "transformers", "recurrent with experts"])
def model(request, tiny_model, tiny_folder, tmp_path_factory):
    if request.param == "decoder":
        return tiny_model
    if request.param == "transformers":
        return treadle.load_model(tiny_folder, device="cpu", backend="transformers")
    return treadle.load_model(families.make(tmp_path_factory.mktemp("model"), "qwen3.5 with experts"), device="cpu")


def members(params, count=8):
    return [replace(params, first_index=index) for index in range(count)]


@pytest.mark.parametrize("changes", [{}, {"top_k": 3, "report_kept": True, "top_logprobs": 2}, {"temperature": 0}])
def test_separate_requests_compute_each_node_of_their_tree_once(model, changes):
    engine, group = new_engine(model), members(replace(PARAMS, **changes))
    samples = finish(engine, *(submit(engine, model, PROMPT, params) for params in group))
    assert_same(samples, alone(model, PROMPT, group))
    assert engine.computed_tokens == len(PROMPT) + len(inner_nodes(samples))
    distinct = len({tuple(sample.tokens) for sample in samples})
    assert distinct == 1 if "temperature" in changes else distinct > 1 and len(inner_nodes(samples)) < 7 * 11


def test_short_answers_to_one_long_prompt_take_the_fewest_passes(tiny_model):
    engine, system = new_engine(tiny_model), tiny.random_tokens(100)
    prompts = [[*system, *[10 + index] * 9] for index in range(16)]
    group = members(replace(PARAMS, max_tokens=8))
    samples = finish(engine, *(submit(engine, tiny_model, prompt, params) for prompt in prompts for params in group))
    nodes = sum(len(inner_nodes(samples[at : at + 8])) for at in range(0, len(samples), 8))
    assert engine.computed_tokens == len(system) + 16 * 9 + nodes
    assert engine.counts["passes"] == 1 + 8  # The others wait one pass for the first to read what they share.


def test_requests_that_come_while_the_prompt_is_read_still_join(tiny_model, monkeypatch):
    sampler, (first, *late), futures = treadle.NativeSampler(tiny_model), members(replace(PARAMS, temperature=0)), []
    forward = type(tiny_model.decoder).forward

    def slow_forward(*arguments):
        while late:
            futures.append(sampler.submit(PROMPT, late.pop()))
        return forward(*arguments)

    monkeypatch.setattr(type(tiny_model.decoder), "forward", slow_forward)
    (sample,) = sampler.submit(PROMPT, first).result()
    assert [future.result()[0].tokens for future in futures] == [sample.tokens] * 7
    assert sampler._engine.computed_tokens == len(PROMPT) + 11
    assert on_device_thread(sampler_usage)(sampler)["engine/shared"] == 7 / 8


@pytest.mark.parametrize(
    "other",
    [{"temperature": 1}, {"top_k": 1}, {"max_tokens": 3}, {"adapter": None}, {"stop": ("e",)}, {"choices": ((7, 8),)}],
)
def test_requests_that_differ_in_more_than_their_seeds_stay_apart(tiny_model, other):
    engine, params = new_engine(tiny_model), replace(PARAMS, stop_ids=(2,))
    both = [params, replace(params, **other)]
    futures = [submit(engine, tiny_model, PROMPT, each) for each in both]
    futures.append(submit(engine, tiny_model, PROMPT, params, scope="another"))
    assert len(engine.scheduler.waiting) == 3
    assert_same(finish(engine, *futures), alone(tiny_model, PROMPT, [*both, params]))


def test_a_later_turn_is_shared_by_those_with_the_same_history(model):
    engine, group = new_engine(model), members(replace(PARAMS, max_tokens=3))
    first = finish(engine, *(submit(engine, model, PROMPT, params) for params in group))
    prompts = [[*PROMPT, *sample.tokens, 7, 8] for sample in first]
    turns = [(p, replace(each, prompt_routes=s.routes)) for p, each, s in zip(prompts, group, first, strict=True)]
    futures = [submit(engine, model, *turn) for turn in turns]
    assert 1 < len(engine._sequences()) == len({tuple(prompt) for prompt in prompts}) < 8
    assert_same(finish(engine, *futures), [alone(model, prompt, [params])[0] for prompt, params in turns])


def test_branches_keep_the_old_keys_through_an_update_and_leave_none_to_be_found(model):
    weights = tiny.disturb(treadle.LocalLearner(model, LoraConfig(rank=2)), 0.05).publish(1)

    def through_an_update(group):
        engine = new_engine(model)
        futures = [submit(engine, model, PROMPT[:9], params) for params in group]
        while not any(sequence.begun for sequence in engine._sequences()):
            engine.step()
        rows = len(engine._sequences())
        engine.update_weights(weights)
        return engine, rows, finish(engine, *futures)

    engine, rows, samples = through_an_update(members(PARAMS))
    assert rows < len({tuple(sample.tokens) for sample in samples})
    assert_same(samples, [through_an_update([params])[2][0] for params in members(PARAMS)])
    (after,) = finish(engine, submit(engine, model, PROMPT[:9], PARAMS))
    assert after.cached_tokens == 0


def test_the_others_go_on_when_the_first_is_cancelled_and_each_has_its_own_stream(model):
    engine, group, streamed = new_engine(model), members(PARAMS), [[] for _ in range(8)]
    first, *others = (
        submit(engine, model, PROMPT, params, lambda index, token, *_, own=own: own.append((index, token)))
        for params, own in zip(group, streamed, strict=True)
    )
    engine.step()
    first.cancel()
    samples = finish(engine, *others)
    assert_same(samples, alone(model, PROMPT, group[1:]))
    assert streamed[1:] == [[(0, token) for token in sample.tokens] for sample in samples] and len(streamed[0]) <= 1
    assert len({id(sample.logprobs) for sample in samples}) == 7


@pytest.mark.parametrize("seed", range(3))
def test_no_shortage_of_rows_or_pages_and_no_order_of_arrival_changes_a_sample(model, seed):
    generator, roomy = random.Random(seed), new_engine(model)
    paged = hasattr(roomy, "store")
    cache_mb = generator.randint(5, 7) * roomy.store.page_bytes / 2**20 if paged else None
    most_rows = [3, 5, 16][seed]
    tight = new_engine(model, max_sequences=most_rows, cache_mb=cache_mb, prefill_tokens=generator.choice([7, 100]))
    for _ in range(2000 * paged):  # Answers used to be short, so too many of these start.
        tight.scheduler.forecast.record(1, stopped=True)
    pairs = members(replace(PARAMS, n=2, max_tokens=24 if paged else 6))[:4:2]
    requests = [(PROMPT[:length], params) for length in (13, 16) for params in pairs]
    generator.shuffle(requests)
    futures = []
    for request in requests:
        futures.append(submit(tight, model, *request))
        for _ in range(generator.choice([0, 0, 1, 3])):
            tight.step()
            running = tight.scheduler.running if paged else [s for each in tight.batches for s in each.sequences]
            assert len(running) <= most_rows
    samples = finish(tight, *futures)
    assert_same(samples, [each for prompt, params in requests for each in alone(model, prompt, [params])])
    assert not paged or tight.cache.pool.available == tight.cache.pool.size
    assert not paged or most_rows < 16 or tight.scheduler.preemptions > 0


def test_guesses_are_checked_for_a_whole_tree_at_once(tiny_model):
    engine = new_engine(tiny_model, speculate=True)
    params = replace(PARAMS, n=4, max_tokens=40, temperature=0.05, top_k=3, report_kept=True)
    expected = alone(tiny_model, PROMPT, [params])
    for _ in range(2):
        assert_same(finish(engine, submit(engine, tiny_model, PROMPT, params)), expected)
    assert engine.counts["guessed_right"] > 0 and engine.counts["rows"] < engine.counts["drawn"]


def test_a_tree_has_the_bits_of_its_answers_alone(tiny_folder):
    model = treadle.load_model(tiny_folder, device="cpu", deterministic=True)
    together = treadle.NativeSampler(model, EngineConfig()).submit(PROMPT, replace(PARAMS, n=8)).result()
    np.testing.assert_equal(*([s.logprobs for s in each] for each in (together, alone(model, PROMPT, members(PARAMS)))))
