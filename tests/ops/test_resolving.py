"""Which implementation each operator gets, and what happens when one is missing or wrong."""

import sys
from dataclasses import replace

import gpu
import numpy as np
import psutil
import pytest
import tiny
import torch

import treadle
from treadle import TreadleError
from treadle.ops import Sizes, resolving
from treadle.ops.cpu.compiled import CompiledOps
from treadle.ops.cpu.compiler import build_kernels
from treadle.ops.resolving import candidates_for, choose_ops, describe
from treadle.runtime.cards import CARDS
from treadle.runtime.device import choose_device, choose_dtype

SIZES = Sizes(width=32, mlp_width=48, heads=2, kv_heads=1, head_width=16, vocab=260, experts=2)
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def no_earlier_verdicts(monkeypatch):
    monkeypatch.setattr(resolving, "_verdicts", {})


@pytest.fixture
def on_a_card(monkeypatch):
    monkeypatch.setattr(resolving, "card_of", lambda _: gpu.CARD)
    return lambda **options: choose_ops(gpu.DEVICE, torch.float32, SIZES, **options)


def too_large(*arguments, **options):
    from triton.runtime.errors import OutOfResources

    raise OutOfResources(131072, 101376, "shared memory")


@pytest.mark.slow
def test_only_the_kernels_that_fail_are_replaced(on_a_card, monkeypatch, caplog, tiny_folder):
    monkeypatch.setattr(gpu.FusedOps, "rms_norm_forward", lambda self, x, *_: x * 1.1)
    monkeypatch.setattr(gpu.FusedOps, "tree_attention", too_large)
    ops = on_a_card()
    assert {o: name for o, name in describe(ops).items() if name != "triton"} == {
        "norm": "plain",
        "tree_attention": "sdpa",
    }
    assert ops.graphs
    assert "norm falls back to plain, because triton disagrees" in caplog.text and "shared memory" in caplog.text

    rows = [tiny.row([5, 6, 7], [8, 9])]
    models = gpu.use(gpu.load(tiny_folder), ops), treadle.load_model(tiny_folder, device="cpu", plain=True)
    np.testing.assert_allclose(*(treadle.LocalLearner(model).forward(rows).logprobs[0] for model in models), atol=1e-4)
    with pytest.raises(TreadleError, match="deterministic = true cannot be kept: for norm"):
        on_a_card(exact=True)


@pytest.mark.parametrize("method", ["decoding_attention", "grouped_linear"])
def test_graphs_need_operators_that_never_wait_for_the_host(monkeypatch, method):
    monkeypatch.setattr(gpu.FusedOps, method, too_large)
    candidates = {operator: [gpu.fused()] for operator in ("decode", "experts")}
    assert not resolving.resolve(candidates, SIZES, gpu.DEVICE, torch.float32, exact=False).graphs


def test_without_triton_a_card_gets_torchs_operators(on_a_card, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "treadle.ops.gpu.fused", None)
    assert set(describe(on_a_card()).values()) == {"plain", "sdpa"} and "need Triton" in caplog.text


@pytest.mark.parametrize(
    ("card", "dtype", "attention", "experts"),
    [
        ("T4", torch.float16, "sdpa", "triton"),
        ("L4", torch.bfloat16, "triton+flash", "triton"),
        ("H100", torch.bfloat16, "triton+flash", "triton+grouped_mm"),
    ],
)
def test_each_card_has_its_own_dtype_and_first_choices(card, dtype, attention, experts):
    assert choose_dtype("auto", CARDS[card]) == dtype
    candidates, _ = candidates_for(torch.device("meta"), CARDS[card], dtype, SIZES, exact=False)
    assert (candidates["tree_attention"][0].name, candidates["experts"][0].name) == (attention, experts)


def test_a_wrong_c_kernel_is_replaced_alone(monkeypatch):
    monkeypatch.setattr(CompiledOps, "swiglu_backward", lambda self, dy, gate_up: torch.zeros_like(gate_up))
    chosen = describe(choose_ops(CPU, torch.float32, SIZES))
    assert chosen.pop("activation") == "torch" and set(chosen.values()) == {"C"}


def test_a_missing_compiler_is_said_and_survived(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert set(describe(choose_ops(CPU, torch.float32, SIZES)).values()) == {"torch"}
    assert "need a C compiler" in caplog.text


@pytest.mark.slow
def test_the_c_kernels_build_without_openmp(monkeypatch, tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text('#!/bin/sh\nfor flag; do [ "$flag" = -fopenmp ] && exit 1; done\nexec cc "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for exact, name in ((False, "C"), (True, "exact C")):
        chosen = describe(choose_ops(CPU, torch.float32, replace(SIZES, vocab=261), exact=exact))
        assert set(chosen.values()) == {name}
    (library,) = tmp_path.glob("treadle/*.so")
    assert b"GOMP" not in library.read_bytes()
    ops, x, weight = CompiledOps(build_kernels()), torch.ones(500, 500), torch.ones(500, 500)
    threads_before, wanted = psutil.Process().num_threads(), torch.get_num_threads() + 7
    monkeypatch.setattr(torch, "get_num_threads", lambda: wanted)
    assert torch.equal(ops.matrix(weight).product(x, None), torch.full((500, 500), 500.0))
    assert psutil.Process().num_threads() >= threads_before + 7


def test_apples_gpu_is_taken_when_it_is_there(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(TreadleError, match="no Apple GPU"):
        choose_device("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (choose_device().type, choose_device(exact=True).type) == ("mps", "cpu")
    candidates, _ = candidates_for(torch.device("mps"), None, torch.float32, SIZES, exact=False)
    assert {ops.name for ranked in candidates.values() for ops in ranked} == {"sdpa"}
