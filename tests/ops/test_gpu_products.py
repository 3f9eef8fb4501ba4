"""The GPU's products with quantised weights and with LoRA: their bits, their edges and their launches."""

from dataclasses import replace

import counting
import gpu
import numpy as np
import pytest
import torch

from treadle.ops import LowRank, Matrix, Ops
from treadle.ops.codes import Codes
from treadle.ops.gpu.coded import count_splits
from treadle.runtime.cards import CARDS

HALF = gpu.HALVES[0]
QKV = slice(0, 150), slice(150, 151), slice(160, 200)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(gpu.DEVICE, dtype)


def random_codes(rows, inputs, bits, group, zeros, counts):
    top, groups = 2**bits, (rows, inputs // group)
    codes, scales = torch.randint(top, (rows, inputs), dtype=torch.uint8), torch.rand(groups) / top
    table = torch.arange(top) if counts else torch.randn(top) * top / 4
    return Codes.of(codes, scales, torch.randint(top, groups) if zeros else None, table).to(gpu.DEVICE)


@pytest.mark.parametrize(
    ("inputs", "bits", "group", "zeros", "counts"),
    [
        (1096, 4, 8, True, True),
        (1120, 4, 32, False, False),
        (1152, 8, 384, True, False),
        (1080, 8, 1080, False, True),
        (72, 4, 24, True, False),
    ],
)
def test_every_form_of_codes_widens_to_its_twins_bits_and_multiplies(inputs, bits, group, zeros, counts):
    codes, ops = random_codes(3 * 22, inputs, bits, group, zeros, counts), gpu.fused()
    assert torch.equal(ops.widen(codes, HALF), codes.widened(HALF))
    x, dy, ends = random(5, inputs), random(5, 22), torch.tensor([2, 2, 5], dtype=torch.int32, device=gpu.DEVICE)
    results = [
        [
            each.coded_product(x, codes, None),
            each.coded_product(x, codes, ends),
            each.coded_input_gradient(dy, codes, ends),
        ]
        for each in (ops, Ops())
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_inputs_are_split_only_while_the_card_has_room():
    h100 = CARDS["H100"]
    assert count_splits(h100, warps=256, inputs=4096) == 6
    assert count_splits(h100, warps=56, inputs=896) == 1
    assert count_splits(h100, warps=1536, inputs=4096) == 1


@pytest.mark.slow
def test_an_exact_coded_product_gives_a_row_the_same_bits_in_any_batch(monkeypatch):
    # The interpreter multiplies with BLAS, which unlike a GPU sums a row in an order that depends on its place.
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a[:, :, None] * b).cumsum(1, dtype)[:, -1])
    codes, x = random_codes(16, 1536, 4, 64, True, True), random(100, 1536)
    card = replace(gpu.CARD, multiprocessors=2)  # So small that the splits would go by the batch.
    for exact in (True, False):
        alone, crowded = (gpu.fused(card, exact=exact).coded_product(rows, codes, None)[-1] for rows in (x[-1:], x))
        assert torch.equal(alone, crowded) == exact


def update(rank, inputs, columns, make=random):
    return LowRank(
        make(len(columns) * rank, inputs), tuple(make(c.stop - c.start, rank) for c in columns), columns, 0.3
    )


def narrowed(lora):
    return replace(lora, a=lora.a.to(HALF), b=tuple(b.to(HALF) for b in lora.b))


@pytest.mark.parametrize("parts", [1, 3, 4, 5])
@pytest.mark.parametrize("rank", [1, 40])
def test_lora_agrees_with_its_twin_for_any_rank_and_parts(rank, parts):
    columns = (*QKV, slice(200, 207), slice(207, 210))[:parts]
    x, matrix, upstream = random(37, 70), Matrix(random(210, 70)), random(37, 210)
    lora, results = update(rank, 70, columns), []
    leaves = [each.requires_grad_() for each in (x, lora.a, *lora.b)]
    for ops in (gpu.fused(replace(gpu.CARD, multiprocessors=8)), Ops()):
        y = ops.linear(x, matrix, None, [(slice(None), lora)], torch.tanh)
        with torch.no_grad():
            sampled = ops.linear(x, matrix, None, [(slice(3, 30), ops.for_sampling(lora))])
        results.append([y, sampled, *torch.autograd.grad(y, leaves, upstream)])
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("rank", [16, 48], ids=["one launch", "two launches"])
def test_the_sampler_and_the_learner_round_an_update_at_the_same_places(rank):
    """Small whole numbers have exact sums in float32, in any order. So only a rounding could differ."""

    def whole(*shape):
        return torch.randint(-20, 20, shape).to(gpu.DEVICE, torch.float32)

    ops, x, matrix = gpu.fused(), whole(20, 64).to(HALF), Matrix(whole(200, 64).to(HALF))
    lora = update(rank, 64, QKV, whole)
    lora = replace(lora, a=lora.a * (1 + 2**-13), scale=3 / 256)  # Masters have bits that the sampler's copy lacks.
    learned = ops.linear(x, matrix, None, [(slice(None), lora)])
    sampled = ops.for_sampling(narrowed(lora))
    gated = replace(sampled, gate=torch.full((20, 1), lora.scale, device=gpu.DEVICE), scale=0.0)
    with torch.no_grad():
        for each in (lora, sampled, gated):
            assert torch.equal(ops.linear(x, matrix, None, [(slice(None), each)]), learned)
        assert not torch.equal(ops.linear(x, matrix, None, []), learned)


def test_an_update_too_small_to_change_any_weight_still_changes_the_output():
    ops, x = gpu.fused(), torch.tensor([[1, -1] * 32], dtype=HALF, device=gpu.DEVICE)
    matrix, lora = Matrix(x.new_ones(16, 64)), LowRank(x / 64, (x.new_full((16, 1), 2**-8),), (slice(0, 16),), 1.0)
    assert torch.equal(matrix.weight + lora.b[0] @ lora.a, matrix.weight)
    with torch.no_grad():
        assert ops.linear(x, matrix, None, [(slice(None), ops.for_sampling(lora))]).tolist() == [[2**-8] * 16]


@pytest.mark.parametrize(("inputs", "in_decoding"), [(896, 1), (4864, 1), (12288, 2)])
def test_loras_launches_do_not_grow_with_its_parts(inputs, in_decoding):
    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    ops, lora = gpu.fused(CARDS["H100"]), update(16, inputs, QKV, empty)
    x, matrix, dy = empty(256, inputs, dtype=HALF), Matrix(empty(200, inputs, dtype=HALF)), empty(256, 200, dtype=HALF)
    sampled = ops.for_sampling(narrowed(lora))
    leaves = [each.requires_grad_() for each in (x, lora.a, *lora.b)]
    with counting.counting() as count:
        for each in (sampled, replace(sampled, gate=empty(256, 1))):
            with count.phase() as events, torch.no_grad():
                ops.linear(x, matrix, None, [(slice(None), each)])
            assert events == ["launch"] * (1 + in_decoding)
        with count.phase() as events:
            torch.autograd.grad(ops.linear(x, matrix, None, [(slice(None), lora)]), leaves, dy)
        assert events == ["launch"] * (2 + 5)
