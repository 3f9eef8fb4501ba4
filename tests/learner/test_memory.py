"""Long prefixes, recomputation, running out of memory, float16 and what a learner holds on to."""

import gc
import weakref

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle
from treadle import AdamStep, LearnerConfig, LoraConfig, SamplingParams, TreadleError
from treadle.errors import GradientNotFinite
from treadle.learner.activations import PassLimits
from treadle.learner.optimizer import MasterAdamW
from treadle.learner.planned import PlannedLearner
from treadle.learner.shared_prefixes import plan_work

DESCENT = AdamStep(lr=1e6, betas=(0.0, 0.0), eps=1e6, clip=0)
SYSTEM = tiny.random_tokens(150)
ROWS = [
    tiny.row(SYSTEM + tiny.random_tokens(100, group + 1), [3 + answer, *tiny.random_tokens(11, answer)])
    for group in range(2)
    for answer in range(4)
]
DISTINCT = 150 + 2 * 100 + 8 * 11


def loss(scores):
    return (scores.logprobs + scores.entropy).sum() / 100, {}


def gradient(learner):
    before = {name: tensor.clone() for name, tensor in learner.publish().tensors.items()}
    learner.optim_step(DESCENT)
    return {name: before[name] - after for name, after in learner.publish().tensors.items()}


def learner_of(model, rank=4, **config):
    return tiny.disturb(treadle.LocalLearner(model, LoraConfig(rank=rank), LearnerConfig(**config)))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=14), max_size=14), st.integers(1, 40))
def test_each_token_after_a_prefix_sees_exactly_its_own_history(sequences, budget):
    def check(work, held):
        for pack in work.packs:
            tokens, everything = np.array([*held, *pack.tokens]), slice(0, len(pack.tree.ends))
            visible = pack.tree.visible(everything, everything, None)
            for index, path in zip(pack.rows, pack.paths, strict=True):
                assert [tokens[visible[at]].tolist() for at in path] == [
                    sequences[index][:n] for n in range(1, len(path) + 1)
                ]
                assert pack.tree.positions[path].tolist() == list(range(len(sequences[index]) - 1))
                yield index
        for prefix in work.prefixes:
            assert prefix.pack.tree.held == len(held)
            yield from check(prefix.work, [*held, *prefix.pack.tokens])

    work = plan_work([tiny.row(tokens[:1], tokens[1:]) for tokens in sequences], budget)
    assert sorted(check(work, [])) == list(range(len(sequences)))


@pytest.mark.parametrize("lean", [{"recompute": False}, {"recompute": True}, {"recompute": True, "offload": True}])
@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.parametrize(
    ("family", "shape"),
    [("mistral", {"sliding_window": 120}), ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2})],
)
def test_a_prompt_past_the_budget_is_computed_once_with_the_same_gradient(tmp_path, family, shape, rank, lean):
    model = treadle.load_model(tiny.make_model(tmp_path, family, **shape), device="cpu")
    whole, small = learner_of(model, rank), learner_of(model, rank, token_budget=40, **lean)
    wanted, got = (learner.forward_backward(ROWS, loss) for learner in (whole, small))
    assert got.computed_tokens == wanted.computed_tokens == small.forward(ROWS).computed_tokens == DISTINCT
    np.testing.assert_allclose(got.logprobs, wanted.logprobs, atol=1e-4)
    assert got.routing == pytest.approx(wanted.routing)
    torch.testing.assert_close(gradient(small), gradient(whole), atol=1e-4, rtol=1e-3)


def test_offloading_leaves_the_gradient_of_a_model_that_transformers_runs(tiny_folder):
    model = treadle.load_model(tiny_folder, device="cpu", backend="transformers")
    learners = learner_of(model), learner_of(model, recompute=True, offload=True)
    for learner in learners:
        learner.forward_backward(ROWS[:2], loss)
    torch.testing.assert_close(*map(gradient, learners), atol=1e-4, rtol=1e-3)
    with pytest.raises(ValueError, match="recompute cannot be false"):
        LearnerConfig(recompute=False, offload=True)


def test_a_model_that_transformers_runs_shares_a_long_prompt_too(tiny_folder):
    model = treadle.load_model(tiny_folder, device="cpu", backend="transformers")
    assert learner_of(model, token_budget=40).forward(ROWS[:4]).computed_tokens == 250 + 4 * 11


def test_only_the_passes_that_would_not_fit_are_recomputed(tiny_model):
    limits = PassLimits(tokens=20, kept=50)
    learner = PlannedLearner(tiny_model, LoraConfig(), LearnerConfig(), seed=0, value_head=False, limits=limits)
    learner.forward_backward([tiny.row([5], [6] * 40), tiny.row([7], [8] * 60)], loss)
    assert learner.usage() == {"memory/recomputed": 0.6, "memory/retries": 0}


@pytest.mark.parametrize("rank", [4, 0])
def test_a_pass_that_runs_out_of_memory_is_made_again_smaller(tiny_model, caplog, rank):
    calls = []

    def greedy(scores):
        calls.append(scores.rows)
        if len(calls) == 2 or scores.rows > 4:  # The second time, some of the gradient is already there.
            torch.empty(2**58)
        return loss(scores)

    rows = [tiny.row([3 + index], tiny.random_tokens(20, index)) for index in range(12)]
    tight, roomy = learner_of(tiny_model, rank, token_budget=80), learner_of(tiny_model, rank)
    for learner, own in ((tight, greedy), (roomy, loss)):
        learner.forward_backward(ROWS[:1], loss)
        assert learner.forward_backward(rows, own).computed_tokens == 240
    assert calls == [4, 4, *[2] * 6] and "Trying again with passes of 40 tokens" in caplog.text
    torch.testing.assert_close(gradient(tight), gradient(roomy), atol=1e-5, rtol=1e-3)


def test_memory_that_runs_out_between_a_weight_and_its_master_doubles_no_gradient(tiny_folder, monkeypatch):
    model, widen, failures = treadle.load_model(tiny_folder, device="cpu", dtype="bfloat16"), torch.Tensor.float, [1]

    def failing(tensor):
        return torch.empty(2**58) if tensor.shape == (32, 48) and failures and failures.pop() else widen(tensor)

    norms = []
    for learner in [treadle.LocalLearner(model, LoraConfig(rank=0)) for _ in range(2)]:
        monkeypatch.setattr(torch.Tensor, "float", failing)
        learner.forward_backward(ROWS[:1], loss)
        norms.append(learner.optim_step(AdamStep()))
    assert not failures and norms[0] == pytest.approx(norms[1], rel=1e-4)


def test_memory_that_no_smaller_pass_saves_names_the_settings_and_loses_no_gradient(tiny_model):
    failed, spared = learner_of(tiny_model, recompute=False), learner_of(tiny_model, recompute=False)
    for learner in (failed, spared):
        learner.forward_backward(ROWS, loss)
    with pytest.raises(
        TreadleError, match=r'rows of up to 262 tokens.* rollout.max_tokens.* learner.recompute = "auto"'
    ):
        failed.forward_backward(ROWS, lambda _: torch.empty(2**58))
    torch.testing.assert_close(gradient(failed), gradient(spared), atol=0, rtol=0)


@pytest.mark.parametrize("size", [1e-7, 1e3], ids=["that would round to zero", "that would overflow"])
def test_float16_gives_the_gradient_of_a_loss(tiny_folder, size):
    gradients = []
    for dtype in ("float16", "float32"):
        learner = learner_of(treadle.load_model(tiny_folder, device="cpu", dtype=dtype))
        for rows in (ROWS[:2], ROWS[2:4]):
            learner.forward_backward(rows, lambda scores: (loss(scores)[0] * size, {}))
        optimizer = learner._policy("default").optimizer
        gradients.append(torch.cat([optimizer.gradient(weight).flatten() for weight in optimizer._masters]) / size)
    assert torch.dist(*gradients) < 0.02 * gradients[1].norm()


def test_in_float16_a_gradient_that_no_scale_makes_finite_is_refused(tiny_folder):
    learner = learner_of(treadle.load_model(tiny_folder, device="cpu", dtype="float16"))
    learner.forward_backward(ROWS[:1], lambda scores: (scores.logprobs.sum() * torch.nan, {}))
    with pytest.raises(GradientNotFinite):
        learner.optim_step(AdamStep())


def test_a_dropped_optimizer_frees_its_masters():
    weight = torch.ones(4, dtype=torch.bfloat16)
    optimizer = MasterAdamW([weight])
    weight.sum().backward()
    optimizer.step(AdamStep())
    left = [weakref.ref(each) for each in (weight, optimizer._masters[weight], optimizer.moment(weight, "exp_avg"))]
    del optimizer, weight
    gc.collect()
    assert [each() for each in left] == [None] * 3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_that_train_in_place_serve_the_sampler_with_no_copy(tiny_folder, dtype):
    model = treadle.load_model(tiny_folder, device="cpu", dtype=dtype)
    learner = PlannedLearner(model, LoraConfig(rank=0), LearnerConfig(), seed=0, value_head=False, in_place=True)
    sampler, params = treadle.NativeSampler(model), SamplingParams(max_tokens=8, seed=0, stop_ids=())
    for version in (1, 2):
        learner.forward_backward(ROWS, loss)
        learner.optim_step(AdamStep(lr=0.05))
        sampler.update_weights(learner.publish())
        (sample,) = sampler.submit(SYSTEM, params).result()
        scored = learner.forward([tiny.row(SYSTEM, sample.tokens)]).logprobs[0][150:]
        assert abs(scored - sample.logprobs).mean() < (1e-4 if dtype == "float32" else 0.05)
        assert sample.versions == [version] * 8 and sampler._engine.decoder is model.decoder
    with pytest.raises(TreadleError, match="cannot serve as a reference"):
        learner.forward(ROWS, adapter=None)
