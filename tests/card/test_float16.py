"""A T4 has no bfloat16, and some families overflow float16."""

import families
import pytest
import runs
import tiny
import torch
from simulated_card import simulate

import treadle
from treadle import TreadleError
from treadle.runtime.cards import CARDS
from treadle.runtime.device import choose_dtype


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """As in the published ones, norms with large weights take the residual stream past 65,504."""

    def enlarge(model):
        for layer in model.model.layers:
            layer.post_feedforward_layernorm.weight.fill_(60000)

    family, shape = families.SHAPES["gemma 3"]
    return tiny.make_model(tmp_path_factory.mktemp("gemma"), family, edit=enlarge, **shape)


def test_gemma_trains_on_a_t4_as_its_plan_says(card_config, gemma, command, tmp_path):
    config = card_config | {"model": gemma}
    _, planned, _ = command("train", runs.write_toml(tmp_path / "run.toml", config), "--dry-run", "--gpu", "T4")
    assert "Memory on T4 in float32" in planned
    with simulate("T4", triton=False):
        steps = runs.steps(treadle.train(config, quiet=True))
    assert max(step["train/grad_norm"] for step in steps) > 0
    assert max(step["gap/max_abs"] for step in steps) < 1e-3


def test_a_model_that_overflows_float16_before_any_update_is_not_blamed_on_its_rate(card_config, gemma):
    config = card_config | {"model": gemma, "dtype": "float16"}
    with simulate("T4", triton=False):
        with pytest.raises(TreadleError, match="--dtype float32") as refusal:
            treadle.train(config, quiet=True)
        assert "rate" not in str(refusal.value)
        assert len(runs.steps(treadle.train(config, {"dtype": "float32"}, quiet=True))) == 2


@pytest.mark.parametrize("model_type", ["gemma2", "gemma3", "gemma3n_text", "gemma4_text", "glm4_moe"])
def test_only_a_card_without_bfloat16_gives_these_families_float32(model_type):
    chosen = [choose_dtype("auto", CARDS[card], model_type=model_type) for card in ("T4", "L4")]
    assert chosen == [torch.float32, torch.bfloat16]
    assert choose_dtype("auto", CARDS["T4"], model_type="qwen3") == torch.float16
