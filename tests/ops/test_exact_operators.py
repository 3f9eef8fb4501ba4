"""Bit-exact mode on the CPU: each way in which a token's result could depend on more than its own sequence."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

import treadle
from treadle import EngineConfig, LearnerConfig, LoraConfig, SamplingParams
from treadle.ops import Sizes, trial

PARAMS = SamplingParams(max_tokens=24, seed=3, stop_ids=(), temperature=0.7)
PROMPT = tiny.random_tokens(45)
EXPERTS = {"num_experts_per_tok": 3, "num_local_experts": 5}
MODELS = {
    "llama": ({"hidden_size": 36, "intermediate_size": 50, "attention_bias": True}, LoraConfig(rank=3, alpha=5)),
    "qwen3": ({"tie_word_embeddings": True, "vocab_size": 272}, LoraConfig(rank=0)),
    "mistral": ({"sliding_window": 20}, LoraConfig(rank=4, targets=("v_proj", "up_proj", "lm_head"))),
    "granitemoe": (
        {"residual_multiplier": 0.22, "logits_scaling": 6.0, "embedding_multiplier": 12.0, **EXPERTS},
        LoraConfig(rank=2, targets=("attention", "experts")),
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def exact(request, tmp_path_factory):
    shape, lora = MODELS[request.param]
    folder = tiny.make_model(tmp_path_factory.mktemp("exact"), request.param, **shape)
    return treadle.load_model(folder, device="cpu", deterministic=True), lora


def sampler_of(model, lora, **config):
    sampler = treadle.NativeSampler(model, EngineConfig(**config))
    sampler.update_weights(tiny.disturb(treadle.LocalLearner(model, lora)).publish())
    return sampler


def bits(samples):
    return [(sample.tokens, sample.logprobs) for sample in samples]


def test_a_sample_does_not_depend_on_its_batch_the_cache_or_pre_emption(exact):
    sampler = sampler_of(*exact)
    alone = [sampler_of(*exact).submit(PROMPT, replace(PARAMS, first_index=i)).result()[0] for i in range(3)]
    others = [sampler.submit(tiny.random_tokens(9 + 7 * i, i + 1), replace(PARAMS, n=2, top_k=i)) for i in range(5)]
    crowded = sampler.submit(PROMPT, replace(PARAMS, n=7)).result()
    cached = sampler.submit(PROMPT, replace(PARAMS, n=3)).result()
    tight = sampler_of(*exact, cache_mb=0.0625, prefill_tokens=7)
    for _ in range(2000):  # Answers used to be short, so too many of these start.
        tight._engine.scheduler.forecast.record(1, stopped=True)
    squeezed = tight.submit(PROMPT, replace(PARAMS, n=7)).result()
    assert all(other.result() for other in others) and cached[0].cached_tokens == 44
    assert tight._engine.scheduler.preemptions > 0
    assert bits(alone) == bits(crowded[:3]) == bits(cached) == bits(squeezed[:3])


@pytest.mark.parametrize(("budget", "recompute"), [(1, False), (100, True), (10_000, False)])
def test_the_learner_gives_the_samplers_bits_and_the_plain_gradient(exact, budget, recompute):
    model, lora = exact
    samples = sampler_of(model, lora).submit(PROMPT, replace(PARAMS, n=5)).result()
    rows = [tiny.row(PROMPT, sample.tokens, temperature=0.7, routes=sample.routes) for sample in samples]
    config, updated = LearnerConfig(token_budget=budget, recompute=recompute), []
    for each in (treadle.load_model(model.chat, device="cpu", plain=True), model):
        learner = tiny.disturb(treadle.LocalLearner(each, lora, config))
        results = learner.forward(rows), learner.forward_backward(rows, lambda s: ((s.logprobs + s.entropy).mean(), {}))
        learner.optim_step(treadle.AdamStep(lr=1e6, betas=(0, 0), eps=1e6, clip=0))
        updated.append(learner.publish().tensors)
    for result in results:
        assert [each[45:].tolist() for each in result.logprobs] == [sample.logprobs for sample in samples]
    torch.testing.assert_close(*updated, atol=1e-4, rtol=1e-3)


def test_the_exact_operators_are_the_plain_ones_twins(exact, monkeypatch):
    monkeypatch.setitem(trial.TOLERANCE, torch.float32, 1e-5)
    sizes = Sizes(width=41, mlp_width=77, heads=6, kv_heads=2, head_width=32, vocab=1001, experts=3, windows=(40,))
    for operator, choice in exact[0].decoder.ops.choices.items():
        assert trial.disagreement(choice.ops, operator, sizes, torch.device("cpu"), torch.float32) is None


@pytest.mark.slow
def test_a_real_model_is_exact_and_the_plain_operators_are_not():
    prompt, differences = tiny.random_tokens(20), []
    for deterministic in (True, False):
        model = treadle.load_model(tiny.REAL_MODEL, device="cpu", deterministic=deterministic, plain=not deterministic)
        samples = treadle.NativeSampler(model).submit(prompt, replace(PARAMS, n=2, max_tokens=6)).result()
        scored = treadle.LocalLearner(model).forward([tiny.row(prompt, s.tokens, temperature=0.7) for s in samples])
        differences.append(abs(np.array(scored.logprobs)[:, 20:] - [s.logprobs for s in samples]).max())
    assert differences[0] == 0 < differences[1]
