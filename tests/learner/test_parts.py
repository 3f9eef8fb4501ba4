import json

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle
from treadle import AdamStep, TreadleError
from treadle.learner.activations import PassCost
from treadle.learner.config import OptimizerConfig
from treadle.learner.optimizer import MasterAdamW
from treadle.learner.packing import pack_rows

pytestmark = pytest.mark.quick


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=12), max_size=12), st.integers(1, 40))
def test_each_token_of_a_pack_sees_exactly_its_own_history(sequences, budget):
    packs = pack_rows([tiny.row(tokens[:1], tokens[1:]) for tokens in sequences], budget)
    assert sorted(index for pack in packs for index in pack.rows) == list(range(len(sequences)))
    for pack in packs:
        assert len(pack.tokens) <= budget or len(pack.rows) == 1
        prefixes = {tuple(sequences[i][:n]) for i in pack.rows for n in range(1, len(sequences[i]))}
        assert len(pack.tokens) == len(prefixes)
        visible = pack.tree.visible(slice(0, len(pack.tokens)), slice(0, len(pack.tokens)), None)
        for index, path in zip(pack.rows, pack.paths, strict=True):
            for position, place in enumerate(path):
                assert pack.tokens[visible[place]].tolist() == sequences[index][: position + 1]
                assert pack.tree.positions[place] == position


def test_packs_are_cut_between_groups():
    rows = [tiny.row([group] * 50, [answer] * 11) for answer in range(20, 24) for group in range(3)]
    assert [len(pack.tokens) for pack in pack_rows(rows, 170)] == [90, 90, 90]


def test_rows_that_are_all_alike_do_not_make_one_huge_pack():
    assert [len(pack.rows) for pack in pack_rows([tiny.row([1], [2] * 10)] * 64, 10)] == [16] * 4


def test_small_updates_to_bfloat16_add_up():
    weight = torch.tensor([0.05], dtype=torch.bfloat16)
    start, optimizer = weight.item(), MasterAdamW([weight])
    for _ in range(1000):
        weight.sum().backward()
        optimizer.step(AdamStep(lr=1e-6))
    assert start - weight.item() == pytest.approx(1e-3, abs=1.3e-4)  # Half the spacing of bfloat16 here.


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])],
)
def test_schedules(schedule, rates):
    config = OptimizerConfig(lr=1, warmup=2, schedule=schedule)
    np.testing.assert_allclose([config.at(step, 6).lr for step in range(1, 7)], [0.5, 1, *rates], atol=1e-4)


def test_the_budget_leaves_room_for_gradients_that_do_not_exist_yet(tiny_model, monkeypatch):
    learner, passes = treadle.LocalLearner(tiny_model, treadle.LoraConfig(rank=0)), []
    gradients = sum(weight.nbytes for weight in tiny_model.decoder.parameters())
    monkeypatch.setattr(PassCost, "peak", lambda cost, tokens, *_: tokens)
    for free in (gradients, gradients + 4):
        monkeypatch.setattr("treadle.learner.local.free_memory", lambda _, free=free: free)
        rows = [tiny.row([5], [6]), tiny.row([7], [8])]
        learner.forward_backward(rows, lambda scores: (passes.append(scores.rows) or scores.logprobs.sum(), {}))
    assert passes == [1, 1, 2]


def test_a_newer_format_is_refused(tiny_model, tmp_path):
    learner = treadle.LocalLearner(tiny_model)
    learner.save(tmp_path)
    (tmp_path / "policy.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(TreadleError, match="Upgrade Treadle"):
        learner.load(tmp_path)
