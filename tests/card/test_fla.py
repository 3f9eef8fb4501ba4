"""fla's kernels, in Triton's interpreter."""

from collections import Counter

import families
import pytest
import runs
import torch
from simulated_card import simulate

import treadle
from treadle.ops import Sizes, trial
from treadle.ops.layouts import DeltaInputs, TokenRuns
from treadle.ops.reference import Ops

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported on current platform")

ONE_HEAD = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_value_head_dim": 16}
SIZES = Sizes(width=32, mlp_width=48, heads=4, kv_heads=2, head_width=16, vocab=260, taps=4, delta=(1, 2, 16, 16))


def fla_ops(card):
    from treadle.ops.gpu.fla import FlaOps

    return FlaOps(card.model)


def test_fla_is_tuned_on_a_long_pass_and_among_few_configurations(monkeypatch):
    with simulate() as card, monkeypatch.context() as patch:
        patch.setattr("triton.runtime.interpreter.GridExecutor.__call__", lambda *_, **__: None)  # Launches do nothing.
        trial.disagreement(fla_ops(card), "delta", SIZES, torch.device("cuda:0"), torch.bfloat16)
    assert min(tokens for _, _, tokens in card.timed) >= 4096
    assert max(Counter(name for name, _, _ in card.timed).values()) <= 3
    assert len(card.timed) <= 24


def test_fla_passes_its_trial(monkeypatch):
    with simulate() as card:
        monkeypatch.setattr("treadle.ops.gpu.fla.TUNING_RUNS", [2])
        assert trial.disagreement(fla_ops(card), "delta", SIZES, torch.device("cuda:0"), torch.float16) is None


def test_a_long_prompt_takes_flas_kernels_without_a_wait():
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(65, 1, 16, generator=generator).half() for _ in range(3))
    inputs, states = (
        DeltaInputs(q, k, v, torch.full((65, 1), -0.05), torch.full((65, 1), 0.5)),
        torch.zeros(2, 1, 16, 16),
    )
    expected = Ops().delta_in_cache(inputs, TokenRuns.of([65], q.device), states, torch.tensor([1]))
    with simulate() as card:
        inputs, kept, slots = DeltaInputs(*(x.cuda() for x in inputs)), states.cuda() * 0, torch.tensor([1]).cuda()
        with card.counting() as counts:
            out = fla_ops(card).delta_in_cache(inputs, TokenRuns.of([65], kept.device), kept, slots)
        torch.testing.assert_close((out.cpu(), kept.cpu()), (expected, states), atol=3e-3, rtol=0)
    assert counts.names["chunk_fwd_kernel_o"] == 1 and counts.waits == 0


def test_a_run_trains_on_fla_and_tunes_nothing_after_its_start(card_config, tmp_path, monkeypatch):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = families.make(tmp_path / "model", "qwen3.5", **layers, **ONE_HEAD)
    with simulate() as card, card.counting() as counts:
        monkeypatch.setattr("treadle.ops.gpu.fla.TUNING_RUNS", [2])
        fla_ops(card).tune_delta((1, 1, 16, 16), torch.device("cuda:0"), torch.bfloat16)
        card.timed.clear()
        counts.names.clear()
        (step,) = runs.steps(treadle.train(card_config, {"model": model, "steps": 1}, quiet=True))
    assert counts.names["chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64"] and not card.timed
    assert step["train/grad_norm"] > 0 and step["gap/mean_abs"] < 0.02
