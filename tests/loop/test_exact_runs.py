"""Whole runs with `deterministic = true`."""

import logging
import os
import sys
from pathlib import Path

import pytest
import runs
import tiny
import torch

import treadle
from treadle.chat import Chat
from treadle.run import determinism as promises

ENVIRONMENTS = Path(tiny.__file__).with_name("tiny_environments.py")


def everything(out):
    lines = tiny.read_lines(Path(out, "metrics.jsonl").read_text())
    metrics = [{key: value for key, value in line.items() if not key.startswith("time/")} for line in lines]
    weights = {name: tensor.view(torch.int32).tolist() for name, tensor in runs.final_weights(out).items()}
    return metrics, runs.records(out), weights


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": {"preset": "dapo", "overlong_penalty": 0.0, "mini_batches": 2}, "rollout.group_size": 2},
        {
            "lora.rank": 0,
            "algorithm.kl_coef": 0.1,
            "environment": {"use": f"{ENVIRONMENTS}:Jittery"},
            "rollout.max_tokens": 100,
            "rollout.stop": ["a", "e", "i", "o", "u", "1", "2", "3"],
        },
    ],
    ids=["dynamic sampling", "several turns in any order"],
)
def test_a_run_repeats_to_the_bit_even_if_it_is_killed(run_config, tmp_path, changes):
    changes |= {
        "deterministic": True,
        "steps": 12,
        "checkpoint.every": 5,
        "data.eval.test": run_config["data"]["train"],
    }
    config = treadle.load_config(run_config, changes).model_dump(mode="json", exclude_defaults=True)
    whole = treadle.train(config)
    assert {step["gap/mean_abs"] for step in runs.steps(whole)} == {0}

    killed = tmp_path / "killed"
    process = runs.start("train", runs.write_toml(tmp_path / "run.toml", config), "--out", killed, "--steps", 999)
    runs.wait_until(lambda: runs.last_step(killed) >= 7, process)
    process.kill()
    process.wait()
    treadle.train(config, {"out": killed, "engine.max_sequences": 3}, from_step=5)
    assert everything(killed) == everything(whole.path)
    other = treadle.train(config, {"out": tmp_path / "other", "seed": 1, "steps": 1})
    assert not all(episode in runs.consumed(killed) for episode in runs.consumed(other.path))


def test_the_setting_arrives_in_an_agents_process(run_config, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    agent = """
import os, sys, urllib.request as web
body = b'{"model": "policy", "messages": [{"role": "user", "content": "hi"}]}'
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
web.urlopen(web.Request(url, body, {"content-type": "application/json"}))
print(1 - sys.flags.hash_randomization)
"""
    changes = {"environment.command": [sys.executable, "-c", agent], "reward": None, "rollout.prompts": 1, "steps": 1}
    (step,) = runs.steps(treadle.train(run_config, changes | {"deterministic": True}))
    assert (step["reward/mean"], step["gap/mean_abs"]) == (1, 0) and "PYTHONHASHSEED" not in os.environ


@pytest.mark.parametrize(
    ("changes", "broken"),
    [
        ({}, set()),
        ({"cluster.learners": 2}, set()),
        ({"engine.dtype": "bfloat16"}, {promises.NO_GAP}),
        ({"rollout.episode_timeout": 5}, {promises.REPEATS}),
        ({"vllm.launch": True}, set(promises.ALL)),
    ],
)
def test_a_setting_that_breaks_a_promise_says_which(run_config, changes, broken, caplog):
    config = treadle.load_config(run_config, changes | {"deterministic": True})
    with caplog.at_level(logging.WARNING):
        promises.check_promises(config, Chat(config.model))
    assert {promise for promise in promises.ALL if promise in caplog.text} == broken


@pytest.mark.parametrize(
    "changes",
    [{"rollout.max_staleness": 1}, {"queue.source": "outside"}, {"server": "http://127.0.0.1:1", "device": "auto"}],
)
def test_one_that_leaves_no_promise_is_refused_unless_the_run_began_with_it(run_config, changes, caplog):
    exact = treadle.load_config(run_config, {"deterministic": True})
    config, chat = treadle.load_config(exact, changes), Chat(exact.model)
    for begun_with in (None, exact):
        with pytest.raises(treadle.TreadleError, match="can promise nothing"):
            promises.check_promises(config, chat, begun_with)
    promises.check_promises(config, chat, config)
    assert all(promise in caplog.text for promise in promises.ALL)


def test_it_is_said_at_the_start_of_a_run(run_config, tmp_path, command):
    config = run_config | {"deterministic": True, "steps": 1}
    file = runs.write_toml(tmp_path / "run.toml", config)
    status, _, said = command("train", file, "--model", tiny.make_model(tmp_path / "gemma", "gemma2"))
    assert status == 1 and "can promise nothing here: the model runs through transformers" in said
    status, _, said = command("train", file, "--dtype", "bfloat16", "--out", tmp_path / "narrow")
    assert status == 1 and 'needs dtype = "float32"' in said
