"""Offloading: the pinned memory that it takes, and the plan's check of the host."""

from dataclasses import replace

import model_shapes
import pytest
import tiny
import torch
from simulated_card import simulate

import treadle
from treadle import LearnerConfig, LoraConfig, TreadleError
from treadle.config.loading import load_config
from treadle.inputs.loading import load_inputs
from treadle.learner import offloading
from treadle.planning.applying import plan_here
from treadle.planning.job import Job, Place
from treadle.planning.plan import make_plan
from treadle.runtime.cards import GIB, find_card


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(offloading, "BLOCK_BYTES", 1024)


def test_a_tensor_just_over_a_power_of_two_pins_little_more_than_its_size(small_blocks):
    with simulate() as card:
        x = torch.linspace(0, 1, 4100, device="cuda", requires_grad=True)
        with card.counting() as counts:
            with offloading.offloading():
                y = x.view(2, -1).T.sin()
            assert x.nbytes <= card.pinned <= offloading.pinned_bytes(x.nbytes) < 1.1 * x.nbytes
            y.sum().backward()
        assert counts.waits == card.pinned == 0
        assert torch.equal(x.grad, x.cos())


def test_the_plan_counts_what_a_pass_pins(small_blocks, card_config, tmp_path):
    settings = {"learner": {"recompute": True, "offload": True}, "rollout.prompts": 1, "rollout.max_tokens": 140}
    settings["model"] = tiny.make_model(tmp_path / "model", num_hidden_layers=8)
    config = load_config(card_config, settings)
    with simulate(triton=False) as card, load_inputs(config) as inputs:
        plan = plan_here(config, inputs)
        learner = treadle.LocalLearner(
            treadle.load_model(config.model, device="cuda"), LoraConfig(rank=0), config.learner
        )
        rows = [tiny.row(tiny.random_tokens(plan.job.prompt), tiny.random_tokens(140, seed)) for seed in (1, 2)]
        learner.forward_backward(rows, lambda scores: (scores.logprobs.sum(), {}))
    assert card.pinned_peak == pytest.approx(plan.offloaded, rel=0.1)


@pytest.fixture(scope="module")
def long_rows(tmp_path_factory):
    """Qwen3-8B with rows of 32,768 tokens, whose layers' inputs take 9 GiB."""
    folder = tmp_path_factory.mktemp("8b")
    model_shapes.write_shape(folder, "qwen3-8b")
    config = {"model": str(folder), "reward": "exact", "data": {"train": model_shapes.write_prompts(folder, 384, 4)}}
    learner = LearnerConfig(recompute=True, offload=True).model_dump()
    return config | {"device": "cuda", "learner": learner, "rollout": {"max_tokens": 32768 - 384}}


def test_a_run_is_refused_if_the_host_cannot_hold_what_it_offloads(long_rows, monkeypatch):
    config = load_config(long_rows)
    with simulate(), load_inputs(config) as inputs:
        monkeypatch.setattr("treadle.planning.job.free_host_memory", lambda: 16 * GIB)
        assert 9 * GIB < plan_here(config, inputs).offloaded < 11 * GIB
        monkeypatch.setattr("treadle.planning.job.free_host_memory", lambda: 8 * GIB)
        with pytest.raises(TreadleError, match=r"(?s)of the host's memory, and 6\.40 GiB.*--learner.offload false"):
            plan_here(config, inputs)


def test_episodes_are_cut_at_what_the_host_holds(long_rows):
    config = load_config(long_rows, {"rollout.max_tokens": 512, "environment.tools": ["submit"]})
    with load_inputs(load_config(long_rows)) as inputs:
        plan = make_plan(Job.of(config, inputs), replace(Place.on(find_card("H100")), host=4 * GIB))
    assert plan.fits and plan.job.cap and 3 * GIB < plan.offloaded <= 4 * GIB
