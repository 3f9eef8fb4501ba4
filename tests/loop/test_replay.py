import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import runs

import treadle
from treadle.loop import trainer


@pytest.mark.parametrize(
    "changes",
    [{}, {"algorithm.preset": "ppo", "optimizer.schedule": "linear"}, {"algorithm.kl_coef": 0.1, "lora.rank": 0}],
)
def test_a_step_replays_exactly_with_or_without_a_checkpoint_before_it(run_config, command, changes):
    treadle.train(run_config, changes | {"checkpoint.every": 2})
    Path(run_config["data"]["train"]).unlink()
    before = runs.contents(run_config["out"])
    for step in (1, 3, 4):
        status, said, _ = command("replay", run_config["out"], "--step", step)
        assert status == 0 and "train/grad_norm" in said and "Every figure is exactly as recorded." in said
    assert runs.contents(run_config["out"]) == before


def test_an_override_changes_that_step_alone(run_config, command):
    treadle.train(run_config, {"steps": 2})
    said = command("replay", run_config["out"], "--step", 2, "--algorithm.advantage", "dr_grpo")[1]
    recorded, replayed, _ = re.search(r"train/grad_norm (.*)", said)[1].split()
    assert recorded != replayed and len(re.search(r"gap/mean_abs (.*)", said)[1].split()) == 2


def test_it_shows_the_tokens_that_differ_most_in_a_step_that_crashed(run_config, command, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(trainer, "learn", lambda *_, **__: 1 / 0)
        treadle.train(run_config)
    status, said, _ = command("replay", run_config["out"], "--step", 1, "--dtype", "bfloat16")
    assert status == 0 and "nothing to compare with" in said
    assert float(re.search(r"(\S+) at most", said)[1]) > 1e-3


def test_a_step_that_cannot_be_replayed_says_why(run_config, command):
    out = treadle.train(run_config, {"steps": 2}).path
    assert "Its last whole step is 2" in command("replay", out, "--step", 3)[2]
    assert "no effect" in command("replay", out, "--step", 1, "--rollout.prompts", 1)[2]
    with closing(sqlite3.connect(out / "queue.sqlite")) as db, db:
        db.execute("UPDATE groups SET purged = 1 WHERE step = 1")
    assert "queue.keep_steps" in command("replay", out, "--step", 2)[2]


def test_it_warns_when_the_steps_before_do_not_repeat(run_config, command, caplog):
    out = treadle.train(run_config, {"steps": 3}).path
    command("replay", out, "--step", 3)
    assert "did not repeat" not in caplog.text
    treadle.train(run_config, {"algorithm.advantage": "rloo"}, accept_changes=True)
    command("replay", out, "--step", 3)
    assert caplog.text.count("did not repeat") == 1
