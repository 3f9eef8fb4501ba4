"""Mixtures of experts: against transformers and PEFT, and with routes recorded and replayed."""

import asyncio
from dataclasses import replace
from functools import partial

import numpy as np
import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file
from tiny_environments import Letters

import treadle
from treadle import AdamStep, EngineConfig, LearnerConfig, LoraConfig, SamplingParams, Task, TreadleError
from treadle.engine.core import Engine
from treadle.engine.request import Request
from treadle.model.files.weights import fill
from treadle.model.peft_files import write_peft
from treadle.rollout.episode import EpisodeRunner
from treadle.types import Routing, read_routing

FAMILIES = {
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 16, "norm_topk_prob": True, "mlp_only_layers": [1]},
    "olmoe": {"num_experts": 6, "clip_qkv": 1.5, "head_dim": 8},
    "mixtral": {"num_local_experts": 6, "sliding_window": 9},
    "granitemoe": {
        "num_local_experts": 6,
        "tie_word_embeddings": True,
        "logits_scaling": 2.0,
        "attention_multiplier": 0.2,
    },
}
EVERYWHERE = LoraConfig(rank=4, alpha=8, targets=("attention", "mlp", "experts"))
PLAIN_DESCENT = AdamStep(lr=1e6, betas=(0.0, 0.0), eps=1e6, clip=0)
PROMPT = tiny.random_tokens(37)


def make(folder, family="qwen3_moe", **options):
    return tiny.make_model(
        folder, family, num_hidden_layers=3, num_experts_per_tok=2, pad_token_id=None, **FAMILIES[family], **options
    )


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return treadle.load_model(make(tmp_path_factory.mktemp("moe")))


def total(scores):
    return scores.logprobs.sum() / 10, {}


def gradient(learner, rows):
    before = {name: tensor.clone() for name, tensor in learner.publish().tensors.items()}
    learner.forward_backward(rows, total)
    learner.optim_step(PLAIN_DESCENT)
    return {name: before[name] - after for name, after in learner.publish().tensors.items()}


def other_routes(tokens, seed=0):
    """Valid routes that the router would not have chosen."""
    routes = np.random.default_rng(seed).random((tokens - 1, 3, 6)).argsort(-1)[..., :2].astype(np.uint8)
    routes[:, 1] = 0  # That layer is dense.
    return routes


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("mode", ["plain", "fast", "packed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_gradients_and_exports_match_transformers_and_peft(family, mode, tmp_path):
    folder = make(tmp_path / "model", family, edit=lambda model: model.bfloat16().float() if mode == "packed" else None)
    model = treadle.load_model(folder, plain=mode == "plain")
    sampler, learner = treadle.NativeSampler(model), tiny.disturb(treadle.LocalLearner(model, EVERYWHERE))
    sampler.update_weights(learner.publish())
    write_peft(learner.publish(), folder, tmp_path)
    reference = peft.PeftModel.from_pretrained(tiny.oracle(folder), tmp_path, is_trainable=True)
    futures = [sampler.submit(PROMPT, SamplingParams(n=3, max_tokens=8, seed=0, adapter=a)) for a in ("default", None)]
    for sample in futures[0].result():
        expected = tiny.oracle_logprobs(reference, PROMPT + sample.tokens)[len(PROMPT) :]
        np.testing.assert_allclose(sample.logprobs, expected.detach(), atol=1e-4)
        (expected.sum() / 10).backward()
    for sample in futures[1].result():
        expected = tiny.oracle_logprobs(tiny.oracle(folder), PROMPT + sample.tokens)[len(PROMPT) :]
        np.testing.assert_allclose(sample.logprobs, expected.detach(), atol=1e-4)
    rows = [tiny.row(PROMPT, sample.tokens, routes=sample.routes) for sample in futures[0].result()]
    expected = {name.replace(".default", ""): p.grad for name, p in reference.named_parameters() if p.requires_grad}
    torch.testing.assert_close(gradient(learner, rows), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_a_run_replays_and_its_merged_export_loads_in_transformers(run_config, family, rank, tmp_path):
    lora = {"rank": rank, "targets": ["experts"]} if rank else {"rank": 0}
    run = treadle.train(run_config | {"model": make(tmp_path / "model", family), "lora": lora, "steps": 2})
    for line in run.metrics:
        assert line["gap/mean_abs"] < 1e-4 and line["moe/replayed"] == 1 and line["moe/max_load"] > 1
    learner = treadle.LocalLearner(treadle.load_model(str(tmp_path / "model")))
    learner.load(run.path / "checkpoints/step-000002")
    expected = tiny.oracle_logprobs(tiny.oracle(treadle.export(run.path, tmp_path / "merged", merge=True)), PROMPT)
    np.testing.assert_allclose(
        learner.forward([tiny.row(PROMPT[:1], PROMPT[1:])]).logprobs[0], expected.detach(), atol=1e-4
    )


@pytest.mark.parametrize("recompute", [False, True])
def test_routes_stay_with_their_tokens(moe, recompute):
    """Each sequence is forced through its own experts, so any shift, merge or wrong cache hit changes its log-probs."""
    page_mb = 3 * 2 * 16 * 2 * 16 * 4 / 2**20
    engine = Engine(moe, EngineConfig(cache_mb=12 * page_mb, prefill_tokens=11))
    prompts, routes = [PROMPT] * 6, [other_routes(20, seed % 3) for seed in range(6)]
    for turn in range(2):
        requests = [
            Request(prompt, SamplingParams(max_tokens=25, seed=seed, stop_ids=(), prompt_routes=routes[seed]), moe.chat)
            for seed, prompt in enumerate(prompts)
        ]
        for request in requests:
            engine.check(request)
            engine.add(request)
        while len(engine.scheduler.running[-1].logprobs if engine.scheduler.running else ()) < 5:
            engine.step()
        engine.scheduler.restart(engine.scheduler.running[-1])  # As when it is pre-empted.
        while engine.busy:
            engine.step()
        samples = [request.future.result()[0] for request in requests]
        assert all(np.array_equal(s.routes[: len(r)], r) for s, r in zip(samples, routes, strict=True))
        rows = [tiny.row(p, s.tokens, routes=s.routes) for p, s in zip(prompts, samples, strict=True)]
        prompts, routes = [[*row.tokens, 7, 8 + turn] for row in rows], [row.routes for row in rows]
    assert any(sample.cached_tokens for sample in samples)
    assert (routes[0].shape, routes[0].dtype) == ((len(rows[0].tokens) - 1, 3, 2), np.uint8)

    learner = treadle.LocalLearner(moe, EVERYWHERE, LearnerConfig(recompute=recompute))
    result = learner.forward(rows)
    for scored, sample in zip(result.logprobs, samples, strict=True):
        np.testing.assert_allclose(scored[-25:], sample.logprobs, atol=5e-5)
    assert result.routing["moe/replayed"] == 1 and 0.01 < result.routing["moe/would_differ"] < 0.5
    free = treadle.LocalLearner(moe, config=LearnerConfig(replay_routes=False)).forward(rows)
    assert abs(free.logprobs[0][-25:] - samples[0].logprobs).max() > 1e-2 and free.routing["moe/replayed"] == 0
    unpacked = treadle.LocalLearner(moe, EVERYWHERE, LearnerConfig(token_budget=1))
    torch.testing.assert_close(gradient(learner, rows), gradient(unpacked, rows), atol=1e-4, rtol=1e-3)


def test_an_episode_keeps_its_routes_across_new_weights(moe):
    sampler, learner, seen = treadle.NativeSampler(moe), treadle.LocalLearner(moe), []

    def after_turn(so_far):
        seen.append(so_far.routes)
        sampler.update_weights(tiny.disturb(learner, 0.5).publish(len(seen)))

    runner = EpisodeRunner(partial(Letters, turns=3), sampler, SamplingParams(max_tokens=99, stop_ids=tuple(range(60))))
    routes = asyncio.run(runner.play(Task("a question"), "g", 0, 0, after_turn))[0].routes
    assert len(seen) == 2 and all(np.array_equal(routes[: len(earlier)], earlier) for earlier in seen)


def test_filler_is_not_a_route_and_a_row_for_the_last_token_is_ignored(moe):
    learner, routes = treadle.LocalLearner(moe), other_routes(len(PROMPT))
    given = (None, routes * 0, routes, np.concatenate([routes, routes[:1] * 0]))
    none, zeros, short, long = learner.forward(
        [tiny.row(PROMPT[:5], PROMPT[5:], routes=each) for each in given]
    ).logprobs
    np.testing.assert_allclose(zeros, none, atol=2e-5)
    assert np.array_equal(short, long) and abs(short - none).max() > 0.1
    for bad, message in ((routes[1:], r"are \[35, 3, 2\], not \[36, 3, 2\]"), (routes + 5, "from 0 to 5")):
        with pytest.raises(TreadleError, match=message):
            learner.forward([tiny.row(PROMPT[:5], PROMPT[5:], routes=bad)])


def test_a_failed_first_episode_leaves_replay_on_and_the_router_learns(moe):
    def crash(task):
        raise OSError("no sandbox")

    (failed,) = asyncio.run(
        EpisodeRunner(crash, treadle.NativeSampler(moe), SamplingParams()).play(Task("q"), "g", 0, 0)
    )
    assert (failed.routes.shape, failed.routes.dtype, failed.mask.any()) == ((0, 3, 2), np.uint8, False)
    own = treadle.NativeSampler(moe).submit([5], SamplingParams(max_tokens=1)).result()[0].routes
    unused = sorted(set(range(6)) - set(own[0, 0]))[:2]
    replayed = tiny.trajectory("g", 2, 1.0, [5], [6], routes=np.array([[unused] * 3]))
    batch = [
        failed,
        treadle.Trajectory.failed("g", 1, "error", "gone"),
        replayed,
        tiny.trajectory("g", 3, 0.0, answer=[]),
    ]
    learner, rows = treadle.LocalLearner(moe, LoraConfig(rank=0)), treadle.Algorithm().rows(batch)
    assert learner.forward(rows).routing["moe/replayed"] == 1
    moved = gradient(learner, rows)
    for name in ("mlp.gate.weight", "mlp.experts.{}.down_proj.weight"):
        rows_moved = [
            moved[f"model.layers.0.{name.format(e)}"][slice(None) if "{}" in name else e].abs().max() > 1e-6
            for e in range(6)
        ]
        assert np.flatnonzero(rows_moved).tolist() == unused


def test_each_expert_arrives_in_its_own_place(moe):
    decoder = moe.decoder.clone()
    sent = load_file(f"{moe.chat.model}/model.safetensors")  # One tensor for each expert, where the decoder has stacks.
    for expert in range(6):
        for offset, part in enumerate(("gate", "up", "down")):
            sent[f"model.layers.2.mlp.experts.{expert}.{part}_proj.weight"].fill_(10 * expert + offset)
    fill(decoder.checkpoint_views(), reversed(sent.items()), "The transfer")
    block = decoder.layers[2].mlp
    for offset, stack in enumerate((*block.gate_up.weight.chunk(2, 1), block.down.weight)):
        assert [matrix.unique().tolist() for matrix in stack] == [[10 * expert + offset] for expert in range(6)]
    weights = treadle.LocalLearner(moe, LoraConfig(rank=0)).publish()
    del weights.tensors["model.layers.2.mlp.experts.4.up_proj.weight"]
    with pytest.raises(TreadleError, match=r"lacks 1 .*experts.4.up_proj"):
        treadle.NativeSampler(moe).update_weights(weights)


def test_replay_narrows_the_gap_to_a_bfloat16_sampler(moe):
    sampler = treadle.NativeSampler(moe, EngineConfig(dtype="bfloat16"))
    samples = sampler.submit(PROMPT, SamplingParams(n=16, max_tokens=60, seed=0, stop_ids=())).result()
    rows = [tiny.row(PROMPT, sample.tokens, routes=sample.routes) for sample in samples]
    on, off = (
        abs(np.array(treadle.LocalLearner(moe).forward(each).logprobs)[:, -60:] - [s.logprobs for s in samples]).mean()
        for each in (rows, [replace(row, routes=None) for row in rows])
    )
    assert 1e-4 < on < off


def test_routing_is_read_from_text_config_and_dense_models_have_no_experts(tiny_model):
    text = {"num_hidden_layers": 4, "num_experts": 300, "num_experts_per_tok": 8}
    routing = read_routing({"num_hidden_layers": 27, "text_config": text})
    assert (routing, routing.dtype, tiny_model.chat.routing) == (Routing(4, 300, 8), np.int16, None)
    with pytest.raises(TreadleError, match="no such layers"):
        treadle.LocalLearner(tiny_model, EVERYWHERE)
