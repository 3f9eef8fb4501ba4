"""A model that transformers runs, on the simulated card."""

import pytest
import runs
import tiny
import torch
from simulated_card import simulate

import treadle
from treadle import AdamStep, LearnerConfig, LoraConfig
from treadle.ops import Tree

PROMPT = tiny.random_tokens(9)
ROWS = [tiny.row(PROMPT, tiny.random_tokens(length, seed=length)) for length in (3, 5, 8)]


def scores_and_gradient(folder, device, recompute):
    model = treadle.load_model(folder, device=device, dtype="float32", backend="transformers")
    learner = tiny.disturb(treadle.LocalLearner(model, LoraConfig(rank=4), LearnerConfig(recompute=recompute)))
    before = {name: tensor.clone() for name, tensor in learner.publish().tensors.items()}
    result = learner.forward_backward(ROWS, lambda scores: (scores.logprobs.sum(), {}))
    learner.optim_step(AdamStep(lr=1e6, betas=(0.0, 0.0), eps=1e6, clip=0))
    gradient = {name: (before[name] - after).cpu() for name, after in learner.publish().tensors.items()}
    return model.decoder.arch, result.computed_tokens, (result.logprobs, gradient)


@pytest.mark.parametrize(("triton", "recompute"), [(True, False), (False, True)])
def test_rows_share_their_prefix_with_no_mask(tiny_folder, monkeypatch, triton, recompute):
    _, computed, expected = scores_and_gradient(tiny_folder, "cpu", recompute)
    masks, visible = [], Tree.visible
    monkeypatch.setattr(Tree, "visible", lambda tree, *rest: masks.append(len(tree.ends)) or visible(tree, *rest))
    with simulate(triton=triton) as card, card.counting() as counts:
        _, on_card, got = scores_and_gradient(tiny_folder, "cuda", recompute)
    assert on_card == computed and computed not in masks
    assert bool(counts.names["key_gradients"]) == triton
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-3)


def test_a_model_whose_attention_needs_more_keeps_its_mask(tmp_path):
    narrow_values = {"v_head_dim": 8, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "head_dim": 8}
    shape = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 24, "first_k_dense_replace": 2}
    folder = tiny.make_model(tmp_path, "deepseek_v3", **shape, **narrow_values)
    *_, expected = scores_and_gradient(folder, "cpu", False)
    with simulate(triton=False):
        arch, _, got = scores_and_gradient(folder, "cuda", False)
    assert arch.trees and not arch.tree_attention
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-3)


def test_it_makes_a_whole_run(card_config, tmp_path):
    with simulate(triton=False, trial=True):
        run = treadle.train(card_config, {"model": tiny.make_model(tmp_path / "model", "cohere")}, quiet=True)
    assert max(step["train/grad_norm"] for step in runs.steps(run)) > 0
