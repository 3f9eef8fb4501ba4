"""Faults that no test on a CPU would show, planted in Treadle. The simulated card must catch each."""

import contextlib

import pytest
import torch
from simulated_card import simulate

import treadle
from treadle import SamplingParams, TreadleError
from treadle.engine.graphs import Graphs
from treadle.model.decoder import Decoder
from treadle.ops.gpu import fused


def faults_of_sampling(folder, device="cuda"):
    """Treadle may stop, or fall back and go on."""
    with simulate() as card:
        sampler = treadle.NativeSampler(treadle.load_model(folder, device=device))
        with contextlib.closing(sampler), contextlib.suppress(RuntimeError, ValueError, TreadleError):
            sampler.submit([5, 6], SamplingParams(max_tokens=3, stop_ids=(), seed=0)).result()
        return " ".join(card.take_faults())


def after_each_forward(monkeypatch, change):
    forward = Decoder.forward
    monkeypatch.setattr(Decoder, "forward", lambda *arguments, **options: change(forward(*arguments, **options)))


def test_with_nothing_planted_there_is_no_fault(tiny_folder):
    assert faults_of_sampling(tiny_folder) == ""


def test_a_tensor_that_is_left_on_the_host(card_config, monkeypatch):
    monkeypatch.setattr("treadle.learner.scoring.upload", lambda values, _, dtype: torch.as_tensor(values, dtype=dtype))
    with simulate(triton=False) as card:
        with pytest.raises(RuntimeError, match="found cuda and cpu"):
            treadle.train(card_config, quiet=True)
        assert "learner/scoring.py" in card.take_faults()[0]


def test_a_host_pointer_in_a_launch(tiny_folder, monkeypatch):
    monkeypatch.setattr(fused, "_no_shifts", lambda _: torch.zeros(2, dtype=torch.int64))
    assert "Pointer argument cannot be accessed" in faults_of_sampling(tiny_folder)


def test_a_launch_on_the_wrong_card(tiny_folder, monkeypatch):
    after_each_forward(monkeypatch, lambda hidden: torch.cuda.set_device(0) or hidden)
    assert "launched on cuda:0 for a tensor on cuda:1" in faults_of_sampling(tiny_folder, "cuda:1")


def test_a_wait_in_a_captured_step(tiny_folder, monkeypatch, caplog):
    after_each_forward(monkeypatch, lambda hidden: hidden if hidden.isfinite().all() else hidden * 0)
    assert "not permitted when stream is capturing" in faults_of_sampling(tiny_folder)
    assert "CUDA GRAPHS ARE OFF" in caplog.text


def test_a_graph_that_outlives_a_tensor_that_it_reads(tiny_folder, monkeypatch):
    gains, capture = [None], Graphs._capture

    def capture_and_replace(graphs, step):
        gains[0] = torch.ones(1, dtype=torch.bfloat16, device="cuda")
        replay = capture(graphs, step)
        gains[0] = gains[0].clone()
        return replay

    after_each_forward(monkeypatch, lambda hidden: hidden if gains[0] is None else hidden * gains[0])
    monkeypatch.setattr(Graphs, "_capture", capture_and_replace)
    assert "memory that was freed or moved" in faults_of_sampling(tiny_folder)


def test_memory_that_is_read_before_it_is_written(card_config, monkeypatch):
    after_each_forward(monkeypatch, lambda hidden: hidden + 0 * torch.empty_like(hidden))
    with simulate(triton=False), pytest.raises(TreadleError, match="not finite"):
        treadle.train(card_config, quiet=True)
