"""The C kernels as each kind of processor builds them, in both dtypes, against plain torch in float32."""

import os
import platform
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

import treadle
from treadle.learner.packing import pack_rows
from treadle.ops import LowRank, Ops
from treadle.ops.codes import Codes
from treadle.ops.cpu.compiled import CompiledOps
from treadle.ops.cpu.compiler import build_kernels
from treadle.ops.cpu.matrices import KernelMatrix, PackedMatrix

CPU = torch.device("cpu")
EMULATED = f"-I{shlex.quote(str(Path(__file__).with_name('emulated')))} -mno-avx512f -D__AVX512F__ -D__AVX512BF16__"
BUILDS = {
    "this processor, float32": ("", torch.float32),
    "this processor, bfloat16": ("", torch.bfloat16),
    "no AVX, bfloat16": ("-mno-avx", torch.bfloat16),
    "AVX-512, float32": (EMULATED, torch.float32),
    "AVX-512, bfloat16": (EMULATED, torch.bfloat16),
}


@pytest.fixture(params=BUILDS)
def dtype(request, monkeypatch):
    flags, dtype = BUILDS[request.param]
    if flags and platform.machine() != "x86_64":
        pytest.skip("The flags are x86's.")
    monkeypatch.setenv("CC", f"{os.environ.get('CC', 'cc')} {flags}")
    monkeypatch.setattr("treadle.ops.cpu.products.has_amx", lambda: False)
    torch.manual_seed(0)
    return dtype


@pytest.fixture
def ops(dtype):
    ops = CompiledOps(build_kernels(bfloat16=dtype == torch.bfloat16))
    ops._products.takes_many = True
    return ops


def numbers(*shape):
    """Both dtypes hold them exactly."""
    return torch.randn(shape).bfloat16().float()


def assert_near(got, wanted, dtype):
    for own, exact in zip(got, wanted, strict=True):
        scale = exact.abs().max().item() if exact.numel() else 0
        torch.testing.assert_close(own.float(), exact, rtol=0, atol=scale * (1e-5 if dtype == torch.float32 else 0.02))


def assert_twins(ops, dtype, call, *inputs):
    results = []
    for each, own in ((ops, dtype), (Ops(), torch.float32)):
        leaves = [x.to(own, copy=True).requires_grad_() for x in inputs]
        out = call(each, *leaves)
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out.dtype)
        results.append([out, *torch.autograd.grad(out, leaves, upstream)])
    assert_near(*results, dtype)


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 5), (96, 64), (100, 193), (401, 787)])
def test_products_at_every_edge_of_a_tile(ops, dtype, outputs, inputs):
    weight, bias = numbers(outputs, inputs), numbers(outputs)
    matrices = [ops.matrix(weight.to(dtype), constant=constant) for constant in (False, True)]
    assert list(map(type, matrices)) == [KernelMatrix, PackedMatrix]
    for rows in (*range(18), 70, 401):
        x, dy = numbers(rows, inputs), numbers(rows, outputs)
        for matrix in matrices:
            got = matrix.product(x.to(dtype), bias.to(dtype)), matrix.input_gradient(dy.to(dtype))
            assert_near(got, (x @ weight.T + bias, dy @ weight), dtype)
        assert_near([matrices[1].unrounded_product(x.to(dtype))], [x @ weight.T], torch.float32)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("outputs", "inputs"), [(3, 8), (101, 200), (803, 832)])
def test_quantised_weights_multiply_as_their_widened_selves(ops, dtype, bits, outputs, inputs):
    counting = Codes.rounding(numbers(outputs, inputs), bits)
    looked_up = replace(counting, table=counting.table.cos(), counts=False, zeros=None, scales=counting.scales.float())
    for codes in (counting, looked_up):
        weight = codes.widened(dtype)
        assert torch.equal(ops.widen(codes, dtype), weight)
        for rows in (1, 19, 390):
            x, dy = numbers(rows, inputs).to(dtype), numbers(rows, outputs).to(dtype)
            assert torch.equal(ops.coded_product(x, codes, None), ops._products.times(x, weight.T, dtype))
            assert torch.equal(ops.coded_input_gradient(dy, codes, None), ops.matrix(weight).input_gradient(dy))


def test_weights_that_train(ops, dtype):
    def call(ops, x, weight, bias):
        return ops.linear(x, ops.matrix(weight), bias, [])

    assert_twins(ops, dtype, call, numbers(37, 21), numbers(45, 21), numbers(45))


@pytest.mark.parametrize("rows", [1, 13, 400])
def test_a_frozen_layer_with_lora_on_some_parts(ops, dtype, rows):
    weight, bias = numbers(90, 17), numbers(90)

    def call(ops, x, a, first, last):
        lora = LowRank(a.float(), (first.float(), last.float()), (slice(0, 9), slice(21, 90)), 0.5)
        matrix = ops.matrix(weight.to(x.dtype), constant=True)
        return ops.linear(x, matrix, bias.to(x.dtype), [(slice(None), lora)], ops.swiglu)

    assert_twins(ops, dtype, call, numbers(rows, 34), numbers(6, 17), numbers(9, 3), numbers(69, 3))


@pytest.mark.parametrize(("width", "window"), [(8, None), (41, 5), (64, 140)])
def test_attention_with_sinks(ops, dtype, width, window):
    prompt = tiny.random_tokens(211)
    (pack,) = pack_rows([tiny.row(prompt, tiny.random_tokens(2 + 31 * seed, seed + 1)) for seed in range(3)], 1000)
    inputs = [numbers(len(pack.tokens), heads, width) for heads in (3, 1, 1)]
    assert_twins(
        ops, dtype, lambda ops, *qkv: ops.tree_attention(pack.tree, window, 0.2, CPU)(*qkv), *inputs, numbers(3)
    )


@pytest.mark.parametrize("output", [0, 1], ids=["logprobs", "entropy"])
def test_the_head(ops, dtype, output):
    weight, targets, scale = numbers(2501, 9), torch.randint(2501, (77,)), torch.rand(77) + 0.1

    def call(ops, hidden):
        own = weight.to(hidden.dtype)
        return ops.head_logprobs(lambda x: x @ own.T, 2501, hidden, targets, scale, own)[output]

    assert_twins(ops, dtype, call, numbers(77, 9))


def test_sampler_and_learner_round_alike(tiny_folder, dtype):
    model = treadle.load_model(tiny_folder, device="cpu", dtype=str(dtype).removeprefix("torch."))
    learner, sampler = tiny.disturb(treadle.LocalLearner(model)), treadle.NativeSampler(model)
    sampler.update_weights(learner.publish())
    prompt = tiny.random_tokens(140)
    samples = sampler.submit(prompt, treadle.SamplingParams(n=3, max_tokens=20, stop_ids=(), seed=0)).result()
    sampler.close()
    rows = [tiny.row(prompt, list(sample.tokens)) for sample in samples]
    scored = learner.forward_backward(rows, lambda scores: (scores.logprobs.sum(), {})).logprobs
    np.testing.assert_allclose([own[140:] for own in scored], [sample.logprobs for sample in samples], atol=1e-4)
