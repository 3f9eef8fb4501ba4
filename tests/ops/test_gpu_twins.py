"""Each Triton kernel against its plain twin, in value and in gradient."""

import logging
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gpu
import numpy as np
import pytest
import tiny
import torch

from treadle import TreadleError, ops
from treadle.learner.packing import pack_rows
from treadle.ops import Ops, Sizes, trial
from treadle.ops.drawing import GREEDY, SAMPLE
from treadle.ops.gpu import fused

SIZES = Sizes(width=40, mlp_width=1100, heads=14, kv_heads=2, head_width=16, vocab=2500, experts=5)


@pytest.mark.parametrize(
    ("sizes", "dtype", "exact"),
    [
        (SIZES, torch.float32, False),
        (replace(SIZES, heads=3, kv_heads=3, head_width=24, window=7, experts=0), torch.float32, True),
        (replace(SIZES, heads=2, kv_heads=1, window=70), gpu.HALF, False),
    ],
)
def test_every_kernel(sizes, dtype, exact, monkeypatch):
    monkeypatch.setitem(trial.TOLERANCE, torch.float32, 1e-5)
    assert trial.disagreement(gpu.FusedOps(exact=exact), sizes, gpu.DEVICE, dtype) is None


@pytest.mark.parametrize("window", [None, 40])
def test_attention_over_a_deep_tree(window):
    generator = np.random.default_rng(0)
    trunk = tiny.random_tokens(90)
    rows = [tiny.row(trunk[: generator.integers(1, 90)], tiny.random_tokens(3 + 11 * i, i + 1)) for i in range(5)]
    (pack,) = pack_rows([*rows, tiny.row([3], [4, 5])], 10**6)
    torch.manual_seed(0)
    q, k, v, upstream = (torch.randn(len(pack.tokens), heads, 16).to(gpu.DEVICE) for heads in (2, 1, 1, 2))
    results = []
    for each in (gpu.FusedOps(), Ops()):
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        out = each.tree_attention(pack.tree, window, 0.3, gpu.DEVICE)(*leaves)
        results.append([out, *torch.autograd.grad(out, leaves, upstream)])
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)


def test_the_kernel_draws_the_tokens_that_its_twin_draws_and_reports_logits_that_are_not_finite():
    torch.manual_seed(0)
    logits = (torch.randn(12, 1300) * 3).to(gpu.DEVICE)[:, :1290]
    logits[1, 5:] = logits[2, :1000] = -torch.inf
    logits[10, 700], logits[11] = torch.inf, torch.nan
    how = torch.tensor([GREEDY, *[SAMPLE] * 10, GREEDY], device=gpu.DEVICE)
    inputs = torch.linspace(0.5, 9, 12, device=gpu.DEVICE), how, torch.rand(12, 2, dtype=torch.float64).to(gpu.DEVICE)
    with np.errstate(all="ignore"):
        (tokens, logprobs), wanted = gpu.FusedOps().draw(logits, *inputs), Ops().draw(logits.clone(), *inputs)
    assert tokens[:10].tolist() == wanted[0][:10].tolist() and 0 <= tokens.min() <= tokens.max() < 1290
    torch.testing.assert_close(logprobs, wanted[1], atol=1e-5, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("fault", "message"),
    [(lambda *_: 1 / 0, "did not build (ZeroDivisionError"), (lambda self, x, *_: x * 1.1, "the norm is off by")],
)
def test_a_broken_kernel_is_announced_and_left_out(fault, message, monkeypatch, caplog):
    monkeypatch.setattr(fused.FusedOps, "rms_norm_forward", fault)
    monkeypatch.setattr(
        ops, "disagreement", lambda fast, sizes, _, dtype: trial.disagreement(fast, sizes, gpu.DEVICE, dtype)
    )
    with caplog.at_level(logging.WARNING):
        assert type(ops.choose_ops(torch.device("cuda"), torch.float32, SIZES)) is Ops
    assert "THE GPU KERNELS ARE OFF" in caplog.text and message in caplog.text
    with pytest.raises(TreadleError, match="deterministic = true cannot be kept"):
        ops.choose_ops(torch.device("cuda"), torch.float32, SIZES, exact=True)


def test_the_trial_covers_the_way_that_a_graph_finds_the_cache():
    class Swapped(gpu.FusedOps):
        def decoding_attention(self, state, *settings):
            return super().decoding_attention(replace(state, shifts=state.shifts.flip(1)), *settings)

    sizes = replace(SIZES, heads=2, kv_heads=1, mlp_width=8)
    assert trial.disagreement(Swapped(), sizes, gpu.DEVICE, torch.float32).startswith("decoding in a burst is off")


def test_every_kernel_compiles_for_an_h100_and_not_again_for_other_lengths():
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), "qwen2.5-0.5b"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
