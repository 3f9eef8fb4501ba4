import shutil
import signal
from pathlib import Path

import pytest
import runs

import treadle
from treadle import TreadleError
from treadle.run.folder import RunFolder


@pytest.fixture
def unbroken(run_config, tmp_path):
    return lambda **changes: treadle.train(run_config | changes, {"out": str(tmp_path / "unbroken")})


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != "lock"}


@pytest.mark.parametrize("rank", [4, 0])
def test_a_resume_on_an_epoch_boundary_equals_an_unbroken_run(run_config, unbroken, rank):
    run_config["lora"]["rank"] = rank
    treadle.train(run_config, {"steps": 2})
    resumed = treadle.train(run_config)
    assert [line["step"] for line in resumed.metrics] == [1, 2, 3, 4]
    runs.assert_same_run(resumed.path, unbroken().path)
    later = [record for record in runs.records(resumed.path) if record["step"] > 2]
    assert sorted({record["row"] for record in later}) == list(range(8))
    assert all(max(record["versions"]) == record["step"] - 1 for record in later)


def test_a_finished_run_is_left_as_it_is(run_config):
    first = treadle.train(run_config)
    assert treadle.train(run_config).metrics == treadle.train(run_config, {"steps": 2}).metrics == first.metrics


def test_old_checkpoints_are_pruned(run_config):
    run = treadle.train(run_config, {"steps": 7, "checkpoint": {"every": 2, "keep": 3}})
    assert RunFolder(run.path).checkpoint_steps() == [4, 6, 7]


def test_going_back_never_consumes_the_abandoned_steps(run_config, unbroken):
    run_config |= {"steps": 6, "checkpoint": {"every": 2, "keep": 0}}
    treadle.train(run_config, {"optimizer.lr": 1e-2})
    run = treadle.train(run_config, {"steps": 5}, from_step=2)
    assert [line["step"] for line in run.metrics] == [1, 2, 3, 4, 5]
    assert RunFolder(run.path).checkpoint_steps() == [2, 4, 5]
    records = runs.records(run.path)
    abandoned = [record for record in records if record["restart"] == 0 and max(record["versions"]) > 2]
    assert {(record["step"], record["dropped"]) for record in abandoned} == {(None, "rolled_back")}
    assert run.metrics[-1]["ledger/dropped/rolled_back"] == len(abandoned) == 48
    runs.assert_same_run(run.path, unbroken(steps=5).path)


def test_a_half_written_checkpoint_is_never_loaded(run_config, unbroken):
    folder = RunFolder(treadle.train(run_config, {"checkpoint.every": 2}).path)
    draft = shutil.move(folder.checkpoint(4), f"{folder.checkpoint(4)}.unfinished")
    Path(draft, "weights.safetensors").write_bytes(b"cut short")
    with folder.metrics.path.open("a") as file:
        file.write('{"step": 5, "rew')
    assert [line["step"] for line in treadle.train(run_config).metrics] == [1, 2, 3, 4]
    assert not Path(draft).exists()
    runs.assert_same_run(folder.path, unbroken().path)


@pytest.mark.slow
def test_ctrl_c_saves_and_a_second_run_cannot_share_the_folder(run_config, unbroken, tmp_path):
    out = run_config["out"]
    process = runs.start(
        "train", runs.write_toml(tmp_path / "c.toml", run_config), "--steps=9999", "--checkpoint.every=9999"
    )
    try:
        runs.wait_until(lambda: runs.last_step(out) >= 2, process)
        with pytest.raises(TreadleError, match="Another run is using"):
            treadle.train(run_config)
        process.send_signal(signal.SIGINT)
        output = process.communicate(timeout=60)[0]
    finally:
        process.kill()
    step = runs.last_step(out)
    assert (process.returncode, RunFolder(out).checkpoint_steps()) == (130, [step])
    assert f"Step {step} is saved" in output and "Traceback" not in output
    runs.assert_same_run(treadle.train(run_config, {"steps": step + 1}).path, unbroken(steps=step + 1).path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer.lr": 0.5}, r"optimizer.lr was 0.01 and is now 0.5.*--accept-changes"),
        ({"lora.rank": 8}, r"lora.rank was 4 and is now 8. Choose another folder with --out\.$"),
        ({"data.prompt_suffix": "!"}, "the training rows differ"),
        ({"device": "cuda:99"}, "CUDA devices"),
    ],
)
def test_a_refused_resume_damages_nothing(run_config, changes, message):
    before = contents(treadle.train(run_config, {"steps": 1}).path)
    with pytest.raises(TreadleError, match=message):
        treadle.train(run_config, changes)
    assert contents(run_config["out"]) == before


def test_changes_can_be_accepted(run_config):
    treadle.train(run_config, {"steps": 1})
    run = treadle.train(run_config, {"steps": 2, "optimizer.lr": 0.5}, accept_changes=True)
    assert [line["train/lr"] for line in run.metrics] == [0.01, 0.5]


def test_a_folder_that_holds_something_else_is_refused(run_config, tiny_folder):
    with pytest.raises(TreadleError, match="not empty and holds no run"):
        treadle.train(run_config, {"out": tiny_folder})


def test_accepted_changes_never_train_on_rollouts_from_before_them(run_config):
    treadle.train(run_config, {"checkpoint": {"every": 2, "keep": 0}})
    run = treadle.train(run_config, {"reward": lambda completion, answer: 100}, from_step=2, accept_changes=True)
    assert [line["reward/mean"] for line in run.metrics[2:]] == [100, 100]


def test_diverged_weights_are_not_saved(run_config):
    with pytest.raises(TreadleError, match="not finite"):
        treadle.train(run_config, {"optimizer.lr": 1e30})
    assert RunFolder(run_config["out"]).checkpoint_steps() == []
