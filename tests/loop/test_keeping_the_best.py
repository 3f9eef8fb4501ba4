import pytest
import runs
import torch
from safetensors.torch import load_file

import treadle
from treadle import TreadleError
from treadle.run.folder import RunFolder

SCORES = [0.1, 0.3, 0.8, 0.5, 0.8, 0.2, 0.1, 0.1]


@pytest.fixture
def scored(run_config):
    def by_step(completions, trainer_state):
        return [SCORES[trainer_state.global_step]] * len(completions)

    data = run_config["data"] | {"eval": {"dev": [{"prompt": "?"}]}}
    return run_config | {"steps": 7, "data": data, "eval": {"every": 1, "reward": by_step}}


def test_the_best_checkpoint_outlives_later_ones_and_a_resume(scored, command, tmp_path):
    scored["checkpoint"] = {"best": "dev", "keep": 1, "every": 3}
    treadle.train(scored, {"steps": 4})
    folder = RunFolder(treadle.train(scored).path)
    assert folder.checkpoint_steps() == [2, 7]
    assert command("export", folder.path, "--to", tmp_path / "best", "--step", "best")[0] == 0
    saved = load_file(folder.checkpoint(2) / "weights.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "best/adapter_model.safetensors"), saved)


@pytest.mark.parametrize(
    ("changes", "last"), [({"eval.stop_at": 0.75}, 2), ({"eval.patience": 3}, 5), ({"eval.stop_at": 0.1}, 0)]
)
def test_a_run_ends_at_a_score_or_out_of_patience_and_stays_ended(scored, changes, last, tmp_path):
    for _ in range(2):
        run = treadle.train(scored, changes)
        assert len(runs.steps(run)) == last and RunFolder(run.path).checkpoint_steps() == [last] * bool(last)
    with pytest.raises(TreadleError, match="checkpoint"):
        treadle.export(run.path, tmp_path / "best", step="best")


def test_a_length_in_passes(run_config):
    assert len(runs.steps(treadle.train(run_config, {"passes": 1.25}))) == 3


@pytest.mark.parametrize("exported", [False, True])
def test_rl_goes_on_from_a_supervised_run_and_reads_its_shape(run_config, tmp_path, exported):
    lora = {"rank": 2, "alpha": 6, "targets": ["attention", "down_proj"]}
    sft = {"model": run_config["model"], "data": run_config["data"], "algorithm": {"preset": "sft"}, "lora": lora}
    first = treadle.train(sft, {"out": tmp_path / "sft", "steps": 2, "optimizer.lr": 0.01})
    start = treadle.export(first.path, tmp_path / "adapter") if exported else first.path
    for steps in (1, 2):
        second = treadle.train(run_config, {"lora": {"init": start}, "steps": steps, "optimizer.lr": 0})
    torch.testing.assert_close(runs.final_weights(second.path), runs.final_weights(first.path))
    assert RunFolder(second.path).config().lora.alpha == 6


def test_a_resume_says_that_the_schedule_has_changed_and_refuses_another_reward(run_config, tmp_path, caplog):
    treadle.train(run_config, {"steps": 1, "optimizer.schedule": "cosine"})
    (path := tmp_path / "reward.py").write_text(f"# A comment.\n{path.read_text()}")
    treadle.train(run_config, {"steps": 2, "optimizer.schedule": "cosine"})
    assert "has changed" not in caplog.text and "steps was 1 and is now 2, which stretches the cosine" in caplog.text
    path.write_text(path.read_text().replace("/ 8", "/ 4"))
    with pytest.raises(treadle.TreadleError, match=r"reward has changed \(reward.py\)"):
        treadle.train(run_config, {"steps": 3, "optimizer.schedule": "cosine"})
