import importlib.util
import json

import pytest
import runs

import treadle
from treadle.loop.callbacks import tracking


def rewards(run):
    return [(line["step"], pytest.approx(line["reward/mean"])) for line in runs.steps(run)]


def test_tensorboard_reads_every_step_and_none_that_was_rolled_back(run_config):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    treadle.train(run_config, {"steps": 2})
    tracked = {"tracking.tensorboard": True, "checkpoint.every": 2}
    for changes, options in (({}, {}), ({"steps": 3}, {"from_step": 2})):
        run = treadle.train(run_config, tracked | changes, **options)
        events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("reward/mean")
        assert [(event.step, event.value) for event in events] == rewards(run)


def test_wandb_gets_each_step_once_across_a_resume(run_config, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    import wandb

    run_config["chat"] = run_config.get("chat", {}) | {"options": {"dsn": "postgres://me:hunter2@host/db"}}
    for steps in (2, 4):
        run = treadle.train(run_config, {"steps": steps, "tracking.wandb": "tests"})
    wandb.teardown()
    files = sorted(run.path.glob("wandb/offline-run-*/*.wandb"))
    sent = [line for file in files for line in wandb_history(file) if "reward/mean" in line]
    assert [(line["step"], line["reward/mean"]) for line in sent] == rewards(run)
    assert len({file.name for file in files}) == 1
    assert all(b"withheld" in file.read_bytes() and b"hunter2" not in file.read_bytes() for file in files)


def wandb_history(path):
    """The file is a LevelDB log of protobuf records: 32 KiB blocks of chunks, each with a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if kind in (1, 4):
            items, whole = Record.FromString(whole).history.item, b""
            yield {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_a_tracker_that_fails_is_named_once_and_training_goes_on(run_config, monkeypatch, caplog):
    monkeypatch.setattr(tracking.TensorBoard, "add", lambda *_: 1 / 0)
    assert len(runs.steps(treadle.train(run_config, {"tracking.tensorboard": True}))) == 4
    assert caplog.text.count("tracking.tensorboard failed") == 1


def test_a_missing_extra_gives_its_command_before_anything_starts(run_config, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "wandb" else find(name, *rest))
    with pytest.raises(treadle.TreadleError, match=r"\[wandb\]"):
        treadle.train(run_config, {"tracking.wandb": "tests"})
