"""A sampler's one call for all of a decoder's layers, against the same layers run one by one."""

import pytest
import tiny
import torch

import treadle
from treadle import LoraConfig, SamplingParams
from treadle.model.fused_layers import FusedLayers
from treadle.ops.cpu.layers import KernelLayers

PARAMS = SamplingParams(n=3, max_tokens=12, seed=1, stop_ids=())
DENSE = {
    "llama": ({"hidden_size": 36, "intermediate_size": 50, "attention_bias": True, "mlp_bias": True}, {}),
    "qwen2": ({}, {"quantize": "int4"}),
    "qwen3": ({}, {}),
    "mistral": ({"sliding_window": 20}, {}),
    "granite": ({"residual_multiplier": 0.22, "attention_multiplier": 0.1}, {}),
}


@pytest.fixture
def calls(monkeypatch):
    made, call = [], KernelLayers.__call__
    monkeypatch.setattr(KernelLayers, "__call__", lambda *arguments: made.append(1) or call(*arguments))
    return made


def bits(sampler, params=PARAMS):
    return [(each.tokens, each.logprobs) for each in sampler.submit(tiny.random_tokens(45), params).result()]


def answers_over_two_updates(model, lora):
    learner, sampler, answers = treadle.LocalLearner(model, lora), treadle.NativeSampler(model), []
    for _ in range(2):
        learner.forward_backward([tiny.row([1, 2], [3, 4, 5])], lambda scores: (scores.logprobs.sum(), {}))
        learner.optim_step(treadle.AdamStep(lr=0.03))
        sampler.update_weights(learner.publish())
        answers.append(bits(sampler))
    sampler.close()
    return answers


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize("family", DENSE)
def test_one_call_gives_the_bits_of_many(family, rank, tmp_path, calls, monkeypatch):
    shape, options = DENSE[family]
    model = treadle.load_model(tiny.make_model(tmp_path, family, **shape), device="cpu", **options if rank else {})
    fused = answers_over_two_updates(model, LoraConfig(rank=rank))
    assert calls and fused[0] != fused[1]
    monkeypatch.setattr(FusedLayers, "__call__", lambda *_: None)
    assert fused == answers_over_two_updates(model, LoraConfig(rank=rank))


def test_a_batch_of_two_adapters_gives_each_its_own(tiny_folder):
    model = treadle.load_model(tiny_folder, device="cpu", deterministic=True)
    sampler = treadle.NativeSampler(model)
    sampler.update_weights(tiny.disturb(treadle.LocalLearner(model)).publish())
    both = [SamplingParams(max_tokens=40, seed=1, stop_ids=(), adapter=name) for name in ("default", None)]
    alone = [bits(sampler, params) for params in both]
    together = [sampler.submit(tiny.random_tokens(45), params) for params in both]
    assert alone[0] != alone[1]
    assert [[(each.tokens, each.logprobs) for each in future.result()] for future in together] == alone
    sampler.close()


def test_an_operator_that_failed_its_trial_is_not_used_inside_the_call(tiny_folder, calls, monkeypatch):
    monkeypatch.setattr("treadle.ops.resolving._verdicts", {})
    monkeypatch.setattr("treadle.ops.cpu.compiled.CompiledOps.swiglu_forward", lambda _, x: torch.zeros_like(x)[:, ::2])
    sampler = treadle.NativeSampler(treadle.load_model(tiny_folder, device="cpu"))
    assert bits(sampler) and not calls
    sampler.close()
