"""Launching, with a small program in place of vLLM's interpreter."""

import asyncio
import importlib
import json
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import httpx
import psutil
import pydantic
import pytest
import runs
from fastapi import FastAPI

from treadle import TreadleError
from treadle.vllm.config import VllmConfig
from treadle.vllm.launch import Launched, server_flags

STAND_IN = """
import http.server, json, os, pathlib, subprocess, sys
worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
seen = {"flags": sys.argv[1:], "environment": dict(os.environ), "pids": [os.getpid(), worker.pid]}
pathlib.Path(__file__).with_name("writing").write_text(json.dumps(seen))
pathlib.Path(__file__).with_name("writing").rename(pathlib.Path(__file__).with_name("seen.json"))
if "--crash" in sys.argv:
    sys.exit("ValueError: no memory for the cache")
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(503 if "--stall" in sys.argv else 200)
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
"""
OWNER = """
import pathlib, sys, types
from treadle.vllm.config import VllmConfig
from treadle.vllm.launch import Launched
config = VllmConfig(launch=True, python=sys.argv[2], options={"stall": True})
chat = types.SimpleNamespace(model=sys.argv[1], routing=None, remote_code=False)
Launched(chat, config, pathlib.Path(sys.argv[3]), lora_rank=0, dtype="auto", deterministic=False)
"""


@pytest.fixture
def python(tmp_path):
    (path := tmp_path / "python").write_text(f"#!{sys.executable}{STAND_IN}")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def launch(python, tiny_model, tmp_path):
    def start(deterministic=False, **settings):
        config = VllmConfig(**{"launch": True, "python": python} | settings)
        return Launched(tiny_model.chat, config, tmp_path, lora_rank=12, dtype="auto", deterministic=deterministic)

    return start


def seen(tmp_path):
    return json.loads((tmp_path / "seen.json").read_text())


def assert_all_end(tmp_path):
    def running(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    runs.wait_until(lambda: not any(map(running, seen(tmp_path)["pids"])), seconds=20)


@pytest.mark.parametrize("deterministic", [True, False])
def test_settings_reach_the_child(launch, tmp_path, monkeypatch, deterministic):
    monkeypatch.delenv("VLLM_BATCH_INVARIANT", raising=False)
    options = {"speculative_config": {"method": "ngram"}, "enable_prefix_caching": False, "max_loras": 2}
    with closing(launch(deterministic, options=options, tensor_parallel=2, devices=(2, 3))):
        flags, environment = seen(tmp_path)["flags"], seen(tmp_path)["environment"]
    assert {'--speculative-config={"method": "ngram"}', "--no-enable-prefix-caching", "--max-loras=2"} < set(flags)
    assert {"--host=127.0.0.1", "--tensor-parallel-size=2", "--max-lora-rank=16", "--generation-config=vllm"} < {*flags}
    assert environment.get("VLLM_BATCH_INVARIANT") == ("1" if deterministic else None)
    assert (environment["VLLM_NO_USAGE_STATS"], environment["CUDA_VISIBLE_DEVICES"]) == ("1", "2,3")
    assert_all_end(tmp_path)


def test_every_route_of_a_launched_server_needs_its_key(launch, tmp_path, monkeypatch):
    with closing(launch()) as server:
        flags, environment = seen(tmp_path)["flags"], seen(tmp_path)["environment"]
    (named,) = (flag.removeprefix("--middleware=") for flag in flags if flag.startswith("--middleware="))
    module, _, name = named.rpartition(".")
    monkeypatch.syspath_prepend(Path(environment["PYTHONPATH"].split(":")[0]))
    monkeypatch.setenv("VLLM_API_KEY", environment["VLLM_API_KEY"])
    app = FastAPI()
    app.add_middleware(getattr(importlib.import_module(module), name))
    app.get("/{route}")(lambda route: route)

    async def status(route, key):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=server.url) as client:
            return (await client.get(route, headers={"authorization": f"Bearer {key}"} if key else {})).status_code

    assert [asyncio.run(status("/collective_rpc", key)) for key in (None, "other", server.key)] == [401, 401, 200]
    assert asyncio.run(status("/health", None)) == 200


def test_a_shared_gpu_sleeps_and_gpus_of_its_own_take_nccl(tiny_model):
    shared, apart = (
        " ".join(server_flags(tiny_model.chat, VllmConfig(launch=True, devices=devices), 0, "auto", cuda=True))
        for devices in ((), (1,))
    )
    assert ("sleep-mode" in shared, "nccl" in shared) == (True, False)
    assert ("sleep-mode" in apart, "nccl" in apart) == (False, True)


def test_a_failed_start_shows_the_log(launch, tmp_path):
    with pytest.raises(TreadleError, match=r"(?s)failed to start.*no memory for the cache"):
        launch(options={"crash": True})
    assert_all_end(tmp_path)
    with pytest.raises(TreadleError, match="start_seconds"):
        launch(options={"stall": True}, start_seconds=1)
    assert_all_end(tmp_path)
    with pytest.raises(TreadleError, match="not a program"):
        launch(python=str(tmp_path / "absent"))


def test_the_server_ends_when_its_owner_is_killed(python, tiny_folder, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    with subprocess.Popen([sys.executable, "-c", OWNER, tiny_folder, python, scratch]) as owner:
        try:
            runs.wait_until((tmp_path / "seen.json").exists, owner)
        finally:
            owner.kill()
    assert_all_end(tmp_path)
    assert not scratch.exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"launch": True, "urls": ["http://127.0.0.1:1"]}, "not both"),
        ({"urls": ["127.0.0.1:1"]}, "http://"),
        ({"urls": ["http://127.0.0.1:1"], "tensor_parallel": 2}, "needs vllm.launch"),
        ({"transfer": "disk"}, "needs vllm.launch or vllm.urls"),
        ({"launch": True, "options": {"logprobs_mode": "raw_logprobs"}}, "Treadle sets it"),
        ({"launch": True, "options": {"hos": "x"}}, "Treadle sets it"),
        ({"launch": True, "options": {"--seed": 1}}, "leading dashes"),
    ],
)
def test_settings_that_cannot_hold_are_refused(settings, message):
    with pytest.raises(pydantic.ValidationError, match=message):
        VllmConfig(**settings)
