"""A Ray cluster of several nodes on loopback, each with a working folder of its own."""

import contextlib
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest
import ray_fixtures
import runs
import tiny
import torch

import treadle
from treadle.learner.policy import read_weights
from treadle.runtime.ray_setup import _scratch_home

BIN = Path(sys.executable).parent
SUBMIT = Path(__file__).parents[2] / "examples" / "cluster" / "submit.sh"
# `ray start --address` would swap loopback for the machine's outward address.
JOIN = """
import sys, time
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
room = {"num_cpus": int(sys.argv[2]), "object_store_memory": 200 << 20}
node = Node(RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", **ports, **room), head=False)
print("It will block forever.")
time.sleep(3600)
"""
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Nodes(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.scratch = self.enter_context(tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp"))
        self.address, self.dashboard = f"127.0.0.1:{free_port()}", free_port()
        self.variables = os.environ | _scratch_home(self.scratch) | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
        self.variables |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        self.variables |= {"RAY_health_check_period_ms": "1000", "RAY_health_check_timeout_ms": "4000"}

    def head(self, cpus, dashboard=False):
        command = [BIN / "ray", "start", "--head", "--block", "--node-ip-address=127.0.0.1", f"--num-cpus={cpus}"]
        command += [f"--port={self.address.partition(':')[2]}", "--disable-usage-stats", f"--temp-dir={self.scratch}"]
        command += [f"--object-store-memory={200 << 20}", "--min-worker-port=0", "--max-worker-port=0"]
        command += [f"--{name}-port={free_port()}" for name in ("dashboard-agent-listen", "ray-client-server")]
        return self._run([*command, f"--include-dashboard={dashboard}", f"--dashboard-port={self.dashboard}"])

    def start(self, cpus):
        return self._run([sys.executable, "-c", JOIN, self.address, str(cpus)])

    def _run(self, command):
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                command, cwd=folder, env=self.variables | {"PYTHONUNBUFFERED": "1"}, stdout=log, stderr=log
            )
        self.callback(self.kill, process)
        runs.wait_until(
            lambda: "block forever" in (text := (folder / "log").read_text()) or (process.poll() and pytest.fail(text))
        )
        return process

    @staticmethod
    def kill(process):
        if process.poll() is None:
            for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.send_signal(signal.SIGKILL)
            process.wait()


@pytest.fixture
def nodes(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", ray_fixtures.TOKEN)
    with Nodes() as nodes:
        yield nodes


def test_a_run_with_split_experts_outlives_a_node(nodes, run_config, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "treadle")
    nodes.head(cpus=4)
    doomed = nodes.start(cpus=3)
    monkeypatch.setenv("SET_AFTER_THE_NODES_STARTED", "8")
    (tmp_path / "reward.py").write_text(
        "import os\ndef letters(completion):\n"
        "    return sum(map(str.isalpha, completion)) / int(os.environ['SET_AFTER_THE_NODES_STARTED'])\n"
    )
    model = tiny.make_model(
        tmp_path / "experts", "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16
    )
    config = run_config | {"model": model, "lora": {"rank": 0}, "optimizer": {"lr": 1e-3, "eps": 1e-4}}
    config |= {"steps": 5, "checkpoint": {"every": 2}}

    class Kill:
        def on_checkpoint(self, step, path):
            if step == 2 and doomed.poll() is None:
                assert (path / "weights").is_dir()
                nodes.kill(doomed)
                threading.Thread(target=replace, daemon=True).start()

    def replace():
        runs.wait_until(lambda: "Waiting for another node" in caplog.text, seconds=400)
        nodes.start(cpus=3)

    cluster = {"address": nodes.address, "learners": 2, "expert_parallel": 2, "deadline": 300}
    placed = treadle.train(config, {"cluster": cluster}, callbacks=[Kill()])
    assert re.search(r"Starting again from step [23]", caplog.text) and "Waiting for another node" in caplog.text
    whole = treadle.train(config, {"out": tmp_path / "alone"})
    assert runs.consumed(placed.path) == runs.consumed(whole.path)
    ours, theirs = (dict(read_weights(run.path / "checkpoints/step-000005", 0).tensors) for run in (placed, whole))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_the_recipe_for_a_ray_job_trains(nodes, run_config, tmp_path):
    nodes.head(cpus=7, dashboard=True)
    (project := tmp_path / "project").mkdir()
    for name in ("reward.py", "train.jsonl"):
        (tmp_path / name).rename(project / name)
    own = {"reward": "reward.py:letters", "data": {"train": "train.jsonl"}, "steps": 1, "cluster": {"learners": 1}}
    runs.write_toml(project / "run.toml", run_config | own)
    command = ["bash", SUBMIT, f"http://127.0.0.1:{nodes.dashboard}", "run.toml", tmp_path / "shared"]
    done = subprocess.run(command, cwd=project, env=nodes.variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert runs.last_step(tmp_path / "shared") == 1
