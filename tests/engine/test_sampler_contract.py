"""What every Sampler promises."""

import asyncio
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest
import servers
import tiny
from tiers import slow

import treadle
from treadle import LoraConfig, SamplingParams, TreadleError
from treadle.errors import ProofFailed
from treadle.workers.weight_proof import prove_published

PROMPT = tiny.random_tokens(40)
PARAMS = SamplingParams(max_tokens=12, seed=5, stop_ids=())


@pytest.fixture(scope="module")
def server(tiny_folder, tmp_path_factory):
    with servers.in_thread(tiny_folder, tmp_path_factory.mktemp("state")) as served:
        yield served


@pytest.fixture(params=["native", "remote", slow("cluster"), "transformers"])
def new_sampler(request, tiny_model):
    def make():
        if request.param == "native":
            return stack.enter_context(closing(treadle.NativeSampler(tiny_model)))
        if request.param == "transformers":
            model = treadle.load_model(tiny_model.chat, backend="transformers")
            return stack.enter_context(closing(treadle.NativeSampler(model)))
        if request.param == "cluster":
            placed = request.getfixturevalue("placed")
            from treadle.workers.ray.sampler import ClusterSampler

            return stack.enter_context(closing(ClusterSampler(placed.replicas(), placed.setup, tiny_model.chat)))
        server = request.getfixturevalue("server")
        connection = stack.enter_context(closing(treadle.Connection(server.url, server.model)))
        return treadle.RemoteSampler(connection, tiny_model.chat)

    with ExitStack() as stack:
        yield make


def ranks(sampler):
    """A server takes only adapters."""
    return (4,) if isinstance(sampler, treadle.RemoteSampler) else (4, 0)


@pytest.fixture
def sampler(new_sampler):
    return new_sampler()


def draw(sampler, prompt=PROMPT, **changes):
    return asyncio.run(sampler.sample(prompt, replace(PARAMS, **changes)))


def learner_logprobs(learner, sample, temperature=1.0, **adapter):
    rows = [tiny.row(PROMPT, sample.tokens, temperature=temperature)]
    return learner.forward(rows, **adapter).logprobs[0][len(PROMPT) :]


@pytest.mark.parametrize("temperature", [0.01, 0.5, 1.0, 2.0])
def test_both_sides_apply_the_temperature(sampler, tiny_model, tiny_oracle, temperature):
    (sample,) = draw(sampler, temperature=temperature)
    expected = tiny.oracle_logprobs(tiny_oracle, PROMPT + sample.tokens, temperature)[len(PROMPT) :]
    assert abs(sample.logprobs - expected.numpy()).mean() < 1e-4
    assert abs(sample.logprobs - learner_logprobs(treadle.LocalLearner(tiny_model), sample, temperature)).mean() < 1e-4


def test_greedy_takes_the_likeliest_token(sampler, tiny_oracle):
    (sample,) = draw(sampler, temperature=0)
    best = tiny.oracle_distribution(tiny_oracle, PROMPT + sample.tokens)[len(PROMPT) - 1 : -1].max(-1)
    assert sample.tokens == best.indices.tolist()
    np.testing.assert_allclose(sample.logprobs, best.values, atol=2e-5)


def test_stops_keep_their_token(sampler):
    (free,) = draw(sampler, max_tokens=40)
    assert (len(free.tokens), free.finish) == (40, "length")
    (stopped,) = draw(sampler, max_tokens=40, stop_ids=(free.tokens[9],))
    assert (stopped.tokens, stopped.finish) == (free.tokens[: free.tokens.index(free.tokens[9]) + 1], "stop")
    pairs = [sampler.chat.decode(free.tokens[at : at + 2]) for at in range(39)]
    at, text = next((at, text) for at, text in enumerate(pairs) if text.isascii())
    (stopped,) = draw(sampler, max_tokens=40, stop=("never", text))
    assert (stopped.tokens, stopped.finish, len(stopped.logprobs)) == (free.tokens[: at + 2], "stop", at + 2)


def test_an_answer_ends_at_the_context(sampler):
    (sample,) = draw(sampler, tiny.random_tokens(509))
    assert (len(sample.tokens), sample.finish) == (3, "length")


def test_prompt_logprobs_ignore_the_cache_and_the_temperature(sampler, tiny_oracle):
    draw(sampler)
    for sample in draw(sampler, n=2, max_tokens=0, temperature=0.3, prompt_logprobs=True):
        assert sample.tokens == []
        assert np.isnan(sample.prompt_logprobs[0])
        np.testing.assert_allclose(sample.prompt_logprobs[1:], tiny.oracle_logprobs(tiny_oracle, PROMPT)[1:], atol=2e-5)


def test_each_member_has_its_own_repeatable_stream(new_sampler):
    whole = [sample.tokens for sample in draw(new_sampler(), n=8)]
    assert len({tuple(tokens) for tokens in whole}) == 8
    halves = [sample.tokens for first in (0, 4) for sample in draw(new_sampler(), n=4, first_index=first)]
    assert halves == whole
    assert not any(sample.tokens in whole for sample in draw(new_sampler(), n=8, seed=PARAMS.seed + 1))
    assert draw(new_sampler(), seed=None)[0].tokens != draw(new_sampler(), seed=None)[0].tokens


@pytest.mark.parametrize("lora", [LoraConfig(rank=4, targets=("attention", "mlp", "lm_head")), LoraConfig(rank=0)])
def test_new_weights_arrive_and_no_old_prefix_survives(new_sampler, tiny_model, lora):
    sampler, fresh, learner = new_sampler(), new_sampler(), treadle.LocalLearner(tiny_model, lora)
    if lora.rank not in ranks(sampler):
        with pytest.raises(TreadleError, match="only LoRA"):
            sampler.update_weights(learner.publish())
        return
    for version in (1, 2):
        (before,) = draw(sampler)
        learner.forward_backward([tiny.row(PROMPT, before.tokens)], lambda scores: (scores.logprobs.sum(), {}))
        learner.optim_step(treadle.AdamStep(lr=0.05))
        np.testing.assert_allclose(draw(sampler)[0].logprobs, before.logprobs, atol=2e-5)  # It has its own snapshot.
        sampler.update_weights(learner.publish())
        (after,) = draw(sampler)
        assert abs(learner_logprobs(learner, before) - before.logprobs).mean() > 0.1
        np.testing.assert_allclose(after.logprobs, learner_logprobs(learner, after), atol=1e-4)
        assert set(after.versions) == {version} == {sampler.version()}
    fresh.update_weights(learner.publish())
    np.testing.assert_allclose(draw(fresh)[0].logprobs, after.logprobs, atol=2e-5)


def test_released_memory_comes_back_with_the_policy(sampler, tiny_model):
    for rank in ranks(sampler):
        learner = tiny.disturb(treadle.LocalLearner(tiny_model, LoraConfig(rank=rank)))
        sampler.update_weights(learner.publish(3))
        draw(sampler)
        sampler.release_memory()
        (sample,) = draw(sampler)
        np.testing.assert_allclose(sample.logprobs, learner_logprobs(learner, sample), atol=2e-5)


def test_the_likeliest_tokens_are_reported(sampler, tiny_oracle):
    (sample,) = draw(sampler, temperature=0.5, top_logprobs=3, prompt_logprobs=True, prompt_top_logprobs=2)
    for reported, temperature, first in ((sample.top_logprobs, 0.5, 39), (sample.prompt_top_logprobs[1:], 1.0, 0)):
        distribution = tiny.oracle_distribution(tiny_oracle, PROMPT + sample.tokens, temperature)
        best = distribution[first : first + len(reported)].topk(len(reported[0]))
        assert np.array(reported)[..., 0].tolist() == best.indices.tolist()
        np.testing.assert_allclose(np.array(reported)[..., 1], best.values, atol=5e-5)
    assert (np.shape(sample.top_logprobs), len(sample.prompt_top_logprobs)) == ((12, 3, 2), 40)


def test_each_request_has_its_own_adapter(sampler, tiny_model):
    learner = treadle.LocalLearner(tiny_model, LoraConfig(rank=2))
    learner.add_adapter("wide", LoraConfig(rank=8, alpha=4, targets=("q_proj", "v_proj", "lm_head")), seed=1)
    for name in ("default", "wide"):
        sampler.update_weights(tiny.disturb(learner, 0.2, adapter=name).publish(adapter=name))
    names = ["wide", None, "default", "wide"]

    async def together():
        return await asyncio.gather(*(sampler.sample(PROMPT, replace(PARAMS, adapter=name)) for name in names))

    samples = [sample for (sample,) in asyncio.run(together())]
    assert len({tuple(sample.tokens) for sample in samples}) == 3
    for name, sample in zip(names, samples, strict=True):
        np.testing.assert_allclose(sample.logprobs, learner_logprobs(learner, sample, adapter=name), atol=5e-5)


def test_incomplete_weights_are_refused_and_change_nothing(sampler, tiny_model):
    before = draw(sampler)[0].tokens
    for rank in ranks(sampler):
        weights = tiny.disturb(treadle.LocalLearner(tiny_model, LoraConfig(rank=rank)), 0.5).publish(1)
        weights.tensors.popitem()
        with pytest.raises(TreadleError, match="lacks 1 of"):
            sampler.update_weights(weights)
    assert (draw(sampler)[0].tokens, sampler.version()) == (before, 0)


@pytest.mark.parametrize(
    ("prompt", "changes", "message"),
    [
        ([], {}, "no tokens"),
        ([tiny.VOCAB], {}, "outside the vocabulary"),
        ([5] * 513, {}, "512"),
        ([5], {"adapter": "defualt"}, "Did you mean 'default'"),
        ([5], {"top_p": 0}, "top_p must be"),
    ],
)
def test_a_bad_request_is_refused_alone(sampler, prompt, changes, message):
    with pytest.raises(TreadleError, match=message):
        draw(sampler, prompt, **changes)
    assert len(draw(sampler)[0].tokens) == 12


def test_a_sampler_proves_which_weights_it_holds(sampler, tiny_model):
    for rank in ranks(sampler):
        learner = tiny.disturb(treadle.LocalLearner(tiny_model, LoraConfig(rank=rank)))
        sampler.update_weights(learner.publish(1))
        prove_published(sampler, learner.publish(1))
        with pytest.raises(ProofFailed, match="not the one that was published"):
            prove_published(sampler, tiny.disturb(learner, 1e-6).publish(1))
        with pytest.raises(ProofFailed, match="still has version 1"):
            prove_published(sampler, learner.publish(2))
