"""Training under top-k and top-p: the learner scores each token over the set that the sampler kept."""

from dataclasses import replace

import numpy as np
import pytest
import servers
import tiny
import torch
import transformers

import treadle
from treadle import LoraConfig, SamplingParams, TreadleError
from treadle.queue import artifact, codec

PROMPT = tiny.random_tokens(9)
PARAMS = SamplingParams(n=3, max_tokens=50, temperature=0.8, top_k=40, top_p=0.7, seed=0, stop_ids=(), report_kept=True)


def sampled(model):
    samples = treadle.NativeSampler(model).submit(PROMPT, PARAMS).result()
    return samples, [tiny.row(PROMPT, each.tokens, temperature=0.8, kept=each.kept) for each in samples]


def test_the_sets_are_those_of_transformers(tiny_model, tiny_oracle):
    (sample, *_), (row, *_) = sampled(tiny_model)
    scores = tiny.oracle_distribution(tiny_oracle, row.tokens, 0.8)[len(PROMPT) - 1 : -1].detach()
    for warper in (transformers.TopKLogitsWarper(40), transformers.TopPLogitsWarper(0.7)):
        scores = warper(None, scores)
    assert np.array_equal(sample.kept, scores.isfinite().nonzero().numpy() + np.array([len(PROMPT), 0]))


@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_a_policy_that_has_moved_is_scored_over_the_samplers_sets(tiny_model, tiny_folder, backend, monkeypatch):
    monkeypatch.setitem(treadle.ops.reference.HEAD_TILE_LOGITS, "cpu", 1)  # So that the rows span several tiles.
    rows = [*sampled(tiny_model)[1], tiny.row(PROMPT, [5, 6, 7], temperature=0.8)]
    rows[0] = replace(rows[0], mask=rows[0].mask & (np.arange(len(rows[0].mask)) % 3 > 0))
    learner = tiny.disturb(treadle.LocalLearner(treadle.load_model(tiny_folder, backend=backend), LoraConfig(rank=0)))
    reference = tiny.oracle(tiny_folder)
    if backend == "auto":  # transformers gives the padding token no gradient.
        reference.get_input_embeddings().padding_idx = None
    reference.load_state_dict(learner.publish().tensors)
    result = learner.forward_backward(rows, lambda scores: ((scores.logprobs + scores.entropy).sum(), {}))
    for row, logprobs in zip(rows, result.logprobs, strict=True):
        full, expected = tiny.oracle_distribution(reference, row.tokens, 0.8), []
        for at in np.flatnonzero(row.mask):
            own = range(tiny.VOCAB) if row.kept is None else row.kept[row.kept[:, 0] == at, 1].tolist()
            within = full[at - 1, list(own)].log_softmax(-1)
            expected.append(within[own.index(row.tokens[at])].item())
            (within[own.index(row.tokens[at])] - (within.exp() * within).sum()).backward(retain_graph=True)
        np.testing.assert_allclose(logprobs[row.mask], expected, atol=1e-4)
    policy = learner._policy("default")
    gradients = {name: weight.grad for name, weight in reference.named_parameters()}
    torch.testing.assert_close(policy.views(policy.optimizer.gradient), gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("settings", "most"), [({"rollout.top_p": 0.6}, 1e-5), ({"rollout.top_k": 5, "deterministic": True}, 0)]
)
def test_a_run_has_no_gap(run_config, settings, most):
    metrics = treadle.train(run_config, settings | {"steps": 2, "algorithm.kl_coef": 0.1}, quiet=True).metrics
    assert all(line["gap/mean_abs"] <= most and line["train/grad_norm"] > 0 for line in metrics)
    assert metrics[0]["train/entropy"] < np.log(settings.get("rollout.top_k", 0.6 * tiny.VOCAB))


def test_a_run_on_a_server_has_no_gap(run_config, tiny_folder, tmp_path):
    with servers.in_thread(tiny_folder, tmp_path / "state") as server:
        settings = {"server": server.url, "device": "auto", "steps": 1, "rollout.top_k": 5}
        (line,) = treadle.train(run_config, settings, quiet=True).metrics
    assert line["gap/mean_abs"] < 1e-5 and line["train/entropy"] < np.log(5)


def test_the_sets_survive_both_queues():
    t = tiny.trajectory(kept=np.array([[2, 7], [2, 9], [3, 8]], np.int32))
    travelled = artifact.read_artifact(artifact.write_artifact(t, "run", "model"), "model", 1.0, lambda _: 0)
    assert codec.decode(codec.encode(t)).kept.tolist() == travelled.kept.tolist() == t.kept.tolist()


@pytest.mark.parametrize(("kept", "message"), [([[9, 4]], "token at 9 is not among"), ([[10, 5]], "must be pairs")])
def test_a_set_that_does_not_fit_its_row_is_refused(tiny_model, kept, message):
    with pytest.raises(TreadleError, match=message):
        treadle.LocalLearner(tiny_model).forward([tiny.row(PROMPT, [5], kept=np.array(kept))])


@pytest.mark.parametrize(
    ("other", "message"), [({"algorithm.teacher": "t"}, "teacher"), ({"vllm.launch": True}, "vLLM")]
)
def test_it_is_refused_where_the_sets_cannot_be_used(run_config, other, message):
    with pytest.raises(TreadleError, match=f"{message}.*rollout.top_p"):
        treadle.train(run_config, {"rollout.top_p": 0.9} | other)
