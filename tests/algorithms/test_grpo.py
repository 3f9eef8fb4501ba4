import numpy as np
import pytest
import tiny
import torch

import treadle
from treadle import Algorithm, AlgorithmConfig, LearnerConfig
from treadle.algorithms.losses import ppo

CENTRED = Algorithm(AlgorithmConfig(advantage="dr_grpo"))


def advantages(algorithm, trajectories):
    return [float(row.inputs["advantages"][-1]) for row in algorithm.rows(trajectories)]


def group(name, *rewards):
    return [tiny.trajectory(name, episode, reward) for episode, reward in enumerate(rewards)]


def gradient(model, algorithm, trajectories, budget=None, skip=False):
    learner = tiny.disturb(treadle.LocalLearner(model, config=LearnerConfig(token_budget=budget)))
    before = torch.cat([tensor.flatten() for tensor in learner.publish().tensors.values()])
    rows = [row for row in algorithm.rows(trajectories) if not skip or algorithm.has_gradient(row)]
    learner.forward_backward(rows, algorithm.loss)
    learner.optim_step(treadle.AdamStep(lr=1e6, betas=(0, 0), eps=1e6, clip=0))
    return before - torch.cat([tensor.flatten() for tensor in learner.publish().tensors.values()])


def test_grpo_divides_by_the_groups_deviation():
    np.testing.assert_allclose(advantages(Algorithm(), group("a", 1, 0, 0, 0)), [1.5, -0.5, -0.5, -0.5], atol=1e-5)


def test_fault_12_groups_go_by_id_in_any_order():
    trajectories, expected = group("a", 1, 0, 0.5) + group("b", 4, 4) + group("alone", 9), [0.5, -0.5, 0, 0, 0, 0]
    for seed in range(5):
        order = np.random.default_rng(seed).permutation(6)
        assert advantages(CENTRED, [trajectories[i] for i in order]) == [expected[i] for i in order]
    assert advantages(Algorithm(), group("alone", 9)) == [0]


def test_fault_12_an_episode_of_three_rows_counts_once():
    split = [tiny.trajectory("a", 0, 1.0, part=part, parts=3) for part in range(3)]
    assert advantages(CENTRED, [*split, tiny.trajectory("a", 1, 0.0)]) == [0.5, 0.5, 0.5, -0.5]


def test_fault_18_no_score_is_not_zero():
    trajectories = group("a", -1, -3, None)
    assert advantages(CENTRED, trajectories) == [1, -1, 0]
    assert [CENTRED.left_out(t) for t in trajectories] == [None, None, "ungraded"]
    assert [row.inputs["weights"].sum() for row in CENTRED.rows(trajectories)] == [0.5, 0.5, 0]


@pytest.mark.parametrize("budget", [1, 1000])
def test_fault_10_the_token_mean_belongs_to_the_whole_step(tiny_model, budget):
    trajectories = [tiny.trajectory("a", 0, 0.0, answer=[7]), tiny.trajectory("a", 1, 1.0, answer=[8] * 9)]
    rows = Algorithm().rows(trajectories)
    rows[0].inputs["advantages"][:], rows[1].inputs["advantages"][:] = -1, 0  # Token losses of 1 and 0.
    learner = treadle.LocalLearner(tiny_model, config=LearnerConfig(token_budget=budget))
    assert learner.forward_backward(rows, Algorithm().loss).metrics["loss"] == pytest.approx(0.1)
    whole = gradient(tiny_model, Algorithm(), trajectories, 1000)
    assert whole.abs().max() > 1e-3
    torch.testing.assert_close(gradient(tiny_model, Algorithm(), trajectories, budget), whole)


def test_skipping_flat_groups_keeps_the_gradient(tiny_model):
    trajectories = [tiny.trajectory("a", i, float(i), answer=[7 + i] * 3) for i in range(2)] + group("b", 0.1, 0.1, 0.1)
    assert [Algorithm().has_gradient(row) for row in Algorithm().rows(trajectories)] == [True] * 2 + [False] * 3
    torch.testing.assert_close(*(gradient(tiny_model, Algorithm(), trajectories, skip=skip) for skip in (True, False)))


@pytest.mark.parametrize("poison", [200.0, -np.inf, np.nan])
def test_fault_11_what_is_behind_a_mask_cannot_reach_the_gradient(tiny_model, poison):
    clean, poisoned = ([tiny.trajectory("a", i, float(i), answer=[7 + i] * 3) for i in range(2)] for _ in range(2))
    for trajectory in clean + poisoned:
        trajectory.mask[3] = False
    poisoned[0].logprobs[3] = poison
    assert torch.equal(gradient(tiny_model, Algorithm(), poisoned), gradient(tiny_model, Algorithm(), clean))


@pytest.mark.parametrize("advantage", [1.0, -1.0, 0.0])
def test_fault_11_a_huge_ratio_on_a_live_token_has_a_finite_gradient(advantage):
    logprobs = torch.zeros(1, requires_grad=True)
    loss = ppo(logprobs, torch.tensor([-200.0]), torch.tensor([advantage]), AlgorithmConfig())
    assert torch.isfinite(loss).all() and torch.isfinite(torch.autograd.grad(loss, logprobs)[0]).all()
