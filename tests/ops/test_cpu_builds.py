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
from tiers import slow_but

import treadle
from treadle.learner.packing import pack_rows
from treadle.ops import LowRank, Matrix, Ops, Span
from treadle.ops.codes import Codes
from treadle.ops.cpu.compiled import CompiledOps
from treadle.ops.cpu.compiler import build_kernels
from treadle.ops.cpu.matrices import KernelMatrix, PackedMatrix
from treadle.ops.drawing import GREEDY, SAMPLE
from treadle.ops.quantized import QuantizedMatrix

SHARED_AND_OWN = [(300, 1), (300, 9), (290, 19), (140, 60), (128, 1), (33, 5), (0, 3), (33, 99), (300, 40)] * 2
CPU = torch.device("cpu")
EMULATED = f"-I{shlex.quote(str(Path(__file__).with_name('emulated')))} -mno-avx512f -D__AVX512F__ -D__AVX512BF16__"
WITHOUT_OPENMP = "-U_OPENMP"
BUILDS = {
    "this processor, float32": ("", torch.float32),
    "this processor, bfloat16": ("", torch.bfloat16),
    "no AVX or OpenMP, bfloat16": (f"-mno-avx {WITHOUT_OPENMP}", torch.bfloat16),
    "AVX-512, float32": (EMULATED, torch.float32),
    "AVX-512, bfloat16": (EMULATED, torch.bfloat16),
}


@pytest.fixture(params=slow_but(BUILDS, "this processor, float32", "this processor, bfloat16"))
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
            assert torch.equal(ops.coded_product(x, codes, None), ops.matrix(weight).product(x, None))
            assert torch.equal(ops.coded_input_gradient(dy, codes, None), ops.matrix(weight).input_gradient(dy))


@pytest.mark.parametrize("rows", [3, 90])
def test_a_layer_of_quantised_and_dense_parts_with_lora(ops, dtype, rows):
    parts = [Codes.rounding(numbers(27, 64), 4), numbers(9, 64).to(dtype), Codes.rounding(numbers(120, 64), 8)]
    weight = torch.cat([part.widened(dtype) if isinstance(part, Codes) else part for part in parts])
    quantised, bias = QuantizedMatrix(weight.to("meta"), parts, ops), numbers(156)

    def call(each, x, a, b):
        matrix = quantised if each is ops else Matrix(weight.float())
        lora = LowRank(a.float(), (b.float(),), (slice(27, 156),), 0.5)
        return each.linear(x, matrix, bias.to(x.dtype), [(slice(None), lora)])

    assert_twins(ops, dtype, call, numbers(rows, 64), numbers(4, 64), numbers(129, 4))


@torch.no_grad()
def test_an_update_that_is_packed_for_sampling_gives_the_same_bits(ops, dtype):
    x, matrix = numbers(9, 701).to(dtype), ops.matrix(numbers(300, 701).to(dtype), constant=True)
    lora = LowRank(numbers(6, 701), (numbers(7, 3), numbers(250, 3)), (slice(0, 7), slice(41, 291)), 0.3)
    unpacked = ops.linear(x, matrix, None, [(slice(2, 8), lora)])
    assert torch.equal(ops.linear(x, matrix, None, [(slice(2, 8), ops.for_sampling(lora))]), unpacked)


def test_a_product_of_many_patches_and_stages_is_the_same_on_any_number_of_threads(ops, dtype):
    x, weight, before = numbers(1400, 1500), numbers(110, 1500), torch.get_num_threads()
    results = []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(ops.matrix(weight.to(dtype), constant=True).product(x.to(dtype), None))
    finally:
        torch.set_num_threads(before)
    assert_near(results[:1], [x @ weight.T], dtype)
    assert all(torch.equal(each, results[0]) for each in results)


def test_draws_are_the_plain_ones_and_score_to_the_same_bits(ops):
    logits, scale = 3 * torch.randn(200, 2700), torch.rand(200) + 0.5
    logits[::2, torch.rand(2700) < 0.99] = -torch.inf
    logits[::4, :1100] = -torch.inf
    how, randomness = torch.tensor([SAMPLE, SAMPLE, GREEDY, SAMPLE, SAMPLE] * 40), torch.rand(200, 2).double()
    randomness[:8] = torch.tensor([0, 1 - 2**-53], dtype=torch.float64).repeat_interleave(4)[:, None]
    tokens, logprobs = ops.draw(logits[:, :2650], scale, how, randomness)
    plain_tokens, plain_logprobs = Ops().draw(logits[:, :2650].clone(), scale, how, randomness)
    assert torch.equal(tokens, plain_tokens)
    torch.testing.assert_close(logprobs, plain_logprobs)
    assert torch.equal(ops.score(logits.clamp(min=-1e30), tokens, scale, 2650)[0], logprobs)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_shows_in_the_log_prob(ops, fault):
    logits = torch.randn(2, 1500)
    logits[:, 1300] = fault
    tokens, logprobs = ops.draw(logits, torch.ones(2), torch.tensor([SAMPLE, GREEDY]), torch.rand(2, 2).double())
    assert not logprobs.isfinite().any() and ((tokens >= 0) & (tokens < 1500)).all()


@pytest.mark.parametrize("window", [None, 150])
@torch.no_grad()
def test_sequences_that_share_pages_attend_as_each_would_alone(ops, dtype, window):
    generator = np.random.default_rng(0)
    stem = generator.permutation(300)
    slots = [np.r_[stem[:shared], 300 + generator.permutation(99)[:own]] for shared, own in SHARED_AND_OWN]
    q, cache = numbers(len(slots), 6, 24).to(dtype), numbers(2, 400, 3, 24).to(dtype)
    together = ops.paged_attention([Span(at, 1, own) for at, own in enumerate(slots)], window, 0.2, CPU)(q, *cache)
    alone = [ops.paged_attention([Span(0, 1, own)], window, 0.2, CPU)(q[[at]], *cache) for at, own in enumerate(slots)]
    assert torch.equal(together, torch.cat(alone))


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
