"""Exchanges recorded from a real vLLM 0.32. `make record-vllm` records them again."""

import pytest
from vllm_sampler import peers
from vllm_sampler.session import run_session

import treadle
from treadle import TreadleError


def test_a_session_goes_as_it_did_with_the_real_server(tmp_path):
    with peers.serving(replay := peers.Replay()) as url:
        run_session(url, treadle.load_model(peers.make_model(tmp_path), device="cpu"))
    assert not replay.left


def test_other_weights_under_the_same_name_are_refused(tmp_path):
    folder = peers.make_model(tmp_path, edit=lambda model: model.model.layers[1].mlp.up_proj.weight.mul_(1.1))
    with peers.serving(peers.Replay()) as url, pytest.raises(TreadleError, match="Start it on the same weights"):
        run_session(url, treadle.load_model(folder, device="cpu"))
