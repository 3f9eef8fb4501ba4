"""Models from a hub on loopback, through the real client."""

import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file, save_file

import treadle
from treadle import TreadleError
from treadle.runtime.hub import PINNED, model_folder

OLD, NEW = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, self.path.partition("?")[0].strip("/").split("/")
        hub.requests += 1
        action, revision, *file = (parts[4:] or ["revision", "main"]) if parts[0] == "api" else parts[2:]
        commit = hub.refs.get(revision, revision)
        files = {path.name: path.read_bytes() for path in hub.commits[commit].iterdir()}
        listing = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        about = {"id": "org/name", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        body = files[file[0]] if action == "resolve" else json.dumps(listing if action == "tree" else about).encode()
        self.send_response(200)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit}
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny_folder, tmp_path, monkeypatch):
    newer = shutil.copytree(tiny_folder, tmp_path / "newer")
    weights = {name: -tensor for name, tensor in load_file(newer / "model.safetensors").items()}
    save_file(weights, newer / "model.safetensors", metadata={"format": "pt"})
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.refs, server.requests = {OLD: Path(tiny_folder), NEW: newer}, {"main": OLD, "v2": NEW}, 0
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_name_may_have_a_revision(hub):
    assert [model_folder(f"org/name{suffix}").name for suffix in ("", "@v2", f"@{NEW}")] == [OLD, NEW, NEW]


def test_a_cache_that_holds_only_a_tokenizer_is_completed_once(hub, monkeypatch):
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        hf_hub_download("org/name", file)
    with monkeypatch.context() as patch, pytest.raises(TreadleError, match="hub did not give it"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        model_folder("org/name")
    assert (model_folder("org/name") / "generation_config.json").is_file()
    asked = hub.requests
    assert model_folder("org/name").name == OLD and hub.requests == asked


def test_a_run_keeps_the_commit_that_it_began_with(hub, run_config, tmp_path):
    config = run_config | {"model": "org/name", "steps": 1}
    run = treadle.train(config)
    hub.refs["main"] = NEW
    shutil.rmtree(tmp_path / "cache")
    assert model_folder("org/name").name == NEW
    treadle.train(config, {"steps": 2})
    treadle.evaluate(run.path, config["data"]["train"])
    adapter = treadle.export(run.path, tmp_path / "adapter")
    treadle.evaluate(adapter, config["data"]["train"], "exact", max_tokens=2)
    peft = json.loads((adapter / "adapter_config.json").read_text())
    assert (peft["base_model_name_or_path"], peft["revision"]) == ("org/name", OLD)
    assert [path.parent.name for path in tmp_path.glob("cache/*/snapshots/*/model.safetensors")] == [OLD]
    assert PINNED not in os.environ
    with pytest.raises(TreadleError, match=f"Set model to org/name@{OLD}"):
        treadle.train(config, {"out": str(tmp_path / "next"), "lora.init": str(adapter)})
