"""The engine on the CUDA operators, against the engine on the plain ones."""

import logging
from contextlib import closing
from dataclasses import replace

import families
import gpu
import numpy as np
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import treadle
from treadle import EngineConfig, LoraConfig, SamplingParams
from treadle.engine import multi_step
from treadle.engine.graphs import Graphs
from treadle.engine.native import sampler_usage
from treadle.runtime.device import on_device_thread

PROMPT = tiny.random_tokens(14)
PARAMS = SamplingParams(max_tokens=5, seed=1, stop_ids=())
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}


class Recording(TorchDispatchMode):
    """Stands in for a CUDA graph where there is no GPU: it replays a step's operators and kernels on the tensors that
    they had, runs none of its Python again, and refuses what a capture would."""

    WAITS = ("_local_scalar_dense", "nonzero", "lift_fresh", "masked_select", "bincount", "unique")

    def __init__(self):
        super().__init__()
        self.calls, self.in_kernel = [], False

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if not self.in_kernel:
            if any(name in str(function) for name in self.WAITS):
                raise RuntimeError(f"{function} needs the host")
            self.calls.append((function, arguments, options or {}, tree_leaves(result)))
        return result

    def launch(self, run, *arguments, **options):
        self.calls.append((run, arguments, options, []))
        self.in_kernel = True
        run(*arguments, **options)
        self.in_kernel = False

    def replay(self):
        for function, arguments, options, kept in self.calls:
            for old, new in zip(kept, tree_leaves(function(*arguments, **options)), strict=False):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def captures(monkeypatch):
    """Lists the graphs that were captured."""
    from triton.runtime.interpreter import InterpretedFunction

    made, capture, init = [], Graphs._capture, Graphs.__init__
    monkeypatch.setattr(multi_step, "MOST_STEPS", 4)
    monkeypatch.setattr("treadle.engine.core.MOST_STEPS", 4)
    monkeypatch.setattr("treadle.ops.gpu.attention.MOST_SPLITS", 2)

    def record(graphs, step):
        launch = InterpretedFunction.__getitem__
        with pytest.MonkeyPatch.context() as patch, Recording() as recording:
            patch.setattr(
                InterpretedFunction, "__getitem__", lambda *k: lambda *a, **o: recording.launch(launch(*k), *a, **o)
            )
            step()
        return recording.replay

    monkeypatch.setattr(Graphs, "__init__", lambda graphs, device: init(graphs, torch.device("cuda")))
    monkeypatch.setattr(Graphs, "_capture", lambda *a: made.append(a) or (record if gpu.INTERPRETED else capture)(*a))
    return made


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("small"), "qwen2", **SMALL)


def pair(folder, **config):
    plain = treadle.load_model(folder, device="cpu", plain=True)
    return plain, [treadle.NativeSampler(model, EngineConfig(**config)) for model in (gpu.load(folder), plain)]


def assert_same(samplers, *requests):
    results = []
    for sampler in samplers:
        submit = on_device_thread(lambda s=sampler: [s.submit(*request) for request in requests])
        results.append([sample for future in submit() for sample in future.result()])
    for fast, plain in zip(*results, strict=True):
        assert (fast.tokens, fast.finish, fast.versions) == (plain.tokens, plain.finish, plain.versions)
        np.testing.assert_allclose(fast.logprobs, plain.logprobs, atol=1e-4)
        np.testing.assert_equal(fast.routes, plain.routes)
    return results[0]


def test_one_graph_survives_updates_mixed_adapters_and_a_cache_that_was_released(folder, captures):
    plain, samplers = pair(folder)
    learner = treadle.LocalLearner(plain, LoraConfig(rank=2, alpha=3, targets=("q_proj", "v_proj", "mlp")))
    learner.add_adapter("other", LoraConfig(rank=4, targets=("k_proj", "lm_head")))
    seen = []
    for version, names in enumerate([("default", "other", None), ("other", None, "default")], 1):
        for name in ("default", "other"):
            weights = tiny.disturb(learner, 0.2, adapter=name).publish(version, adapter=name)
            for sampler in samplers:
                sampler.update_weights(weights)
        seen += assert_same(samplers, *((PROMPT, replace(PARAMS, adapter=name)) for name in names))
        held = samplers[0]._engine.store.layers  # So that the next cache cannot land in the same place.
        samplers[0].release_memory()
        for layer in held:
            torch.inference_mode()(layer.fill_)(torch.nan)
    assert len(captures) == 1 and samplers[0]._engine.multi_step.graphs.enabled
    assert len({tuple(sample.logprobs) for sample in seen}) == 5


def test_an_adapter_that_every_row_uses_gets_a_new_graph_only_for_a_new_scale(folder, captures):
    plain, samplers = pair(folder)
    for alpha, graphs in ((3, 1), (3, 1), (5, 2)):
        weights = tiny.disturb(treadle.LocalLearner(plain, LoraConfig(rank=2, alpha=alpha)), 0.2).publish()
        for sampler in samplers:
            sampler.update_weights(weights)
        assert_same(samplers, (PROMPT, replace(PARAMS, max_tokens=3)))
        assert len(captures) == graphs
    assert sampler_usage(samplers[0])["engine/in_graphs"] == pytest.approx(2 / 3)  # Prefill draws the first token.


def test_whole_models_take_the_place_of_each_other_under_one_graph(folder, captures):
    plain, samplers = pair(folder)
    learner = treadle.LocalLearner(plain, LoraConfig(rank=0))
    for version in (1, 2):
        for sampler in samplers:
            sampler.update_weights(
                tiny.disturb(learner).publish(version) if sampler is samplers[0] else learner.publish(version)
            )
        assert_same(samplers, (PROMPT, PARAMS))
    assert len(captures) == 1


def test_sequences_end_inside_a_multi_step_run_and_leave_a_cache_that_can_be_used(folder, captures):
    _, samplers = pair(folder)
    (free,) = samplers[1].submit(PROMPT, replace(PARAMS, max_tokens=7)).result()
    streamed = []
    stopped, *_ = assert_same(
        samplers,
        (PROMPT, replace(PARAMS, max_tokens=7, stop_ids=(free.tokens[2],))),
        (PROMPT[:3], replace(PARAMS, max_tokens=3, temperature=0)),
        (PROMPT[:9], replace(PARAMS, max_tokens=5, temperature=0.6), lambda _, token, *rest: streamed.append(token)),
    )
    assert stopped.finish == "stop" and len(stopped.tokens) <= 3 and streamed[:5] == streamed[5:]
    (resumed,) = assert_same(samplers, ([*PROMPT, *stopped.tokens, 7], replace(PARAMS, max_tokens=2, top_k=3)))
    assert resumed.cached_tokens == len(PROMPT) + len(stopped.tokens) - 1


def test_experts_their_routes_and_their_adapters_are_in_the_graph(tmp_path, captures):
    shape = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, **SMALL}
    plain, samplers = pair(tiny.make_model(tmp_path, "qwen3_moe", **shape))
    weights = tiny.disturb(treadle.LocalLearner(plain, LoraConfig(rank=2, targets=("experts",))), 0.2).publish()
    for sampler in samplers:
        sampler.update_weights(weights)
    assert_same(samplers, (PROMPT[:4], PARAMS), (PROMPT[:4], replace(PARAMS, adapter=None)))
    assert len(captures) == 1 and samplers[0]._engine.multi_step.graphs.enabled


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "lfm2", "gemma 4", "gpt-oss", "deepseek-v3"])
def test_each_kind_of_layer_decodes_in_a_graph_and_trains(name, tmp_path, captures):
    fewer_heads = {"num_attention_heads": 2, "num_key_value_heads": 2 if "deepseek" in name else 1}
    folder = families.make(tmp_path, name, **fewer_heads, **{"linear_num_value_heads": 2} if "qwen" in name else {})
    plain, samplers = pair(folder)
    prompt, params = PROMPT[:6], replace(PARAMS, n=1, max_tokens=4)
    (whole,) = assert_same(samplers, (prompt, params))
    assert captures and samplers[0]._engine.multi_step.graphs.enabled
    # A multi-step run goes on past a stop, so the next turn must not take its state for the answer's.
    (cut,) = assert_same(samplers, (prompt, replace(params, seed=5)))
    stopped = replace(params, seed=5, stop_ids=(cut.tokens[1],))
    samplers = pair(folder)[1]
    assert_same(samplers, (prompt, stopped))
    assert_same(samplers, ([*prompt, *cut.tokens[:2], 9], replace(params, max_tokens=1)))

    rows, gradients = [tiny.row(prompt, whole.tokens), tiny.row(prompt, cut.tokens)], []
    for model in (gpu.load(folder), plain):
        learner = treadle.LocalLearner(model, LoraConfig(rank=0))
        learner.forward_backward(rows, lambda scores: (scores.logprobs.sum(), {}))
        policy = learner._policy("default")
        gradients.append({key: each.cpu() for key, each in policy.views(policy.optimizer.gradient).items()})
    torch.testing.assert_close(*gradients, atol=3e-4, rtol=1e-3)


def test_a_graph_that_disagrees_is_announced_and_left_out(folder, captures, monkeypatch, caplog):
    monkeypatch.setattr(Graphs, "_capture", lambda *_: lambda: None)
    with caplog.at_level(logging.WARNING):
        assert_same(pair(folder)[1], (PROMPT, replace(PARAMS, max_tokens=3)))
    assert "CUDA GRAPHS ARE OFF" in caplog.text


@pytest.mark.parametrize("lora", [LoraConfig(rank=2, targets=("q_proj", "v_proj", "mlp")), LoraConfig(rank=0)])
@pytest.mark.parametrize("budget", [None, 8], ids=["one pack", "a shared prefix"])
def test_the_learners_gradient_is_the_plain_one(folder, lora, budget):
    rows = [tiny.row(PROMPT, tiny.random_tokens(3 + seed, seed), temperature=0.7) for seed in (1, 2)]
    results = []
    for model in (gpu.load(folder), treadle.load_model(folder, device="cpu", plain=True)):
        learner = tiny.disturb(treadle.LocalLearner(model, lora, treadle.LearnerConfig(token_budget=budget)))
        learner.forward_backward(rows, lambda scores: ((scores.logprobs + scores.entropy).sum(), {}))
        learner.optim_step(treadle.AdamStep(lr=1e6, betas=(0, 0), eps=1e6, clip=0))
        results.append({name: tensor.cpu() for name, tensor in learner.publish().tensors.items()})
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", gpu.HALVES, ids=str)
@pytest.mark.parametrize("rank", [2, 0])
def test_a_whole_step_in_16_bits(tmp_path, captures, rank, dtype):
    model = gpu.load(tiny.make_model(tmp_path, "qwen3", **SMALL), dtype=dtype)
    learner, rows = treadle.LocalLearner(model, LoraConfig(rank=rank)), [tiny.row(PROMPT, [5, 6, 7])]
    before = learner.forward_backward(rows, lambda scores: (-scores.logprobs.sum(), {})).logprobs[0].sum()
    learner.optim_step(treadle.AdamStep(lr=1e-2))
    with closing(treadle.NativeSampler(model, sleep_mode=True)) as sampler:
        sampler.update_weights(learner.publish())
        (sample,) = sampler.submit(PROMPT, PARAMS).result()
        assert sampler._engine.multi_step.graphs.enabled
    after, scored = learner.forward([*rows, tiny.row(PROMPT, sample.tokens)]).logprobs
    assert after.sum() > before
    assert abs(scored[len(PROMPT) :] - sample.logprobs).mean() < 0.05


@pytest.mark.slow
def test_exact_kernels_give_the_sampler_and_the_learner_the_same_bits(folder, captures, monkeypatch):
    # The interpreter multiplies with BLAS, which unlike a GPU sums a row in an order that depends on its place.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a[:, :, None] * b).cumsum(1, dtype)[:, -1])
    model = gpu.load(folder, exact=True)
    learner, prompt = tiny.disturb(treadle.LocalLearner(model, LoraConfig(rank=2))), tiny.random_tokens(62)
    with closing(treadle.NativeSampler(model, EngineConfig(prefill_tokens=40))) as sampler:
        sampler.update_weights(learner.publish())
        samples = sampler.submit(prompt, replace(PARAMS, n=2, temperature=0.7)).result()
    rows = [tiny.row(prompt, sample.tokens, temperature=0.7) for sample in samples]
    scored = learner.forward_backward(rows, lambda scores: (scores.logprobs.sum(), {})).logprobs
    assert [each[62:].tolist() for each in scored] == [sample.logprobs for sample in samples]
