"""Helpers for tests that train."""

import json
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import torch

import treadle
from treadle.model.files.stored_tensors import StoredTensors
from treadle.queue.records import read_records
from treadle.run.folder import RunFolder


def steps(run):
    return [line for line in run.metrics if "time/step" in line]


def untimed(run):
    return [
        {key: value for key, value in line.items() if not key.startswith(("time/", "ledger/"))} for line in run.metrics
    ]


def records(out):
    with closing(treadle.SqliteQueue(Path(out) / "queue.sqlite")) as queue:
        return [record.to_json() for record in read_records(queue)]


def consumed(out):
    """What each step trained on."""
    return sorted((r["step"], r["row"], r["episode"], r["tokens"]) for r in records(out) if r["step"])


def final_weights(out):
    folder = RunFolder(out)
    return dict(StoredTensors(folder.checkpoint(folder.choose_checkpoint(None)), "weights.safetensors"))


def assert_same_run(out, other):
    assert consumed(out) == consumed(other)
    torch.testing.assert_close(final_weights(out), final_weights(other), atol=1e-5, rtol=0)


def contents(out):
    """Every stored byte. SQLite makes its two side files even for a reader."""
    files = (path for path in Path(out).rglob("*") if path.is_file() and not path.name.endswith(("-shm", "-wal")))
    return {path: path.read_bytes() for path in files}


def write_toml(path, config):
    def value(item):
        table = isinstance(item, dict)
        return (
            f"{{ {', '.join(f'{json.dumps(k)} = {value(v)}' for k, v in item.items())} }}"
            if table
            else json.dumps(item)
        )

    Path(path).write_text("".join(f"{key} = {value(item)}\n" for key, item in config.items()))
    return str(path)


def start(*arguments, **options):
    command = [sys.executable, "-m", "treadle", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def wait_until(condition, process=None, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def last_step(out):
    return max((line["step"] for line in RunFolder(out).metrics.read()), default=-1)
