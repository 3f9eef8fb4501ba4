"""The real hub client against a small hub on loopback."""

import hashlib
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants

from treadle.data import load_tasks
from treadle.errors import TreadleError

CARD = b"""---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: [main/held.jsonl]}
- config_name: other
  data_dir: other
- config_name: deep
  data_files: "other/**/*.jsonl"
---
"""


def parquet(prompt):
    pq.write_table(pa.table({"question": [prompt]}), buffer := io.BytesIO())
    return buffer.getvalue()


def jsonl(prompt):
    return json.dumps({"question": prompt}).encode()


BRANCHES = {
    ("org/card", "main"): {
        "README.md": CARD,
        "main/train-00000-of-00002.parquet": parquet("first"),
        "main/train-00001-of-00002.parquet": parquet("second"),
        "main/train-old/stale.parquet": parquet("stale"),
        "main/held.jsonl": jsonl("held"),
        "other/dev.jsonl": jsonl("other dev"),
        "other/train/0.jsonl": jsonl("other train"),
    },
    ("org/default", "main"): {
        "README.md": CARD.replace(b"config_name: main", b"config_name: main\n  default: true"),
        "main/held.jsonl": jsonl("default"),
    },
    ("org/plain", "main"): {"train.parquet": parquet("train"), "train.jsonl": jsonl("copy"), "test.csv": b"prompt\nt"},
    ("org/pushed", "main"): {"data/test_hard-00000-of-00001.parquet": parquet("hard")},
    ("org/single", "main"): {"README.md": b"# No metadata", "rows.jsonl": jsonl("only")},
    ("org/script", "main"): {"script.py": b"", "raw/train.jsonl": jsonl("raw")},
    ("org/script", "refs/convert/parquet"): {"default/train/0000.parquet": parquet("converted")},
    ("org/archive", "main"): {"data.zip": b""},
    ("org/gated", "main"): {"train.jsonl": jsonl("secret")},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        route = r"(?:/api)?/datasets/(\w+/\w+)/(?:revision|resolve)/([^/]+)/?(.*)"
        repo, revision, file = map(unquote, re.fullmatch(route, urlsplit(self.path).path).groups())
        if self.server.is_down:
            return self.reply(503)
        if (repo, revision) not in BRANCHES:
            return self.reply(404, error="RevisionNotFound" if (repo, "main") in BRANCHES else "RepoNotFound")
        files, commit = BRANCHES[repo, revision], hashlib.sha1(revision.encode()).hexdigest()
        if not file:
            info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(info).encode())
        return self.reply(403, error="GatedRepo") if repo == "org/gated" else self.reply(200, files[file], commit)

    do_HEAD = do_GET

    def reply(self, status, body=b"", commit="", error=""):
        self.send_response(status)
        etag = hashlib.sha1(body).hexdigest()
        for header in {
            "Content-Length": len(body),
            "ETag": etag,
            "X-Repo-Commit": commit,
            "X-Error-Code": error,
        }.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.is_down = False
        endpoint = f"http://127.0.0.1:{server.server_port}"
        # The client reads HF_ENDPOINT and its other variables into these, once, when it is imported.
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def prompts(name):
    return [task.prompt for task in load_tasks(f"hf:org/{name}")]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("card:main:train", ["first", "second"]),
        ("card:main:train@[1:]", ["second"]),
        ("card:main:test", ["held"]),
        ("card:other:validation", ["other dev"]),
        ("card:deep:train", ["other dev", "other train"]),
        ("default:test", ["default"]),
        ("plain:train", ["train"]),
        ("plain:default:test", ["t"]),
        ("pushed:test_hard", ["hard"]),
        ("single:train", ["only"]),
        ("script:train", ["converted"]),
    ],
)
def test_layouts_online_and_then_from_the_cache(monkeypatch, caplog, name, expected):
    assert prompts(name) == expected
    assert ("Parquet conversion" in caplog.text) == (expected == ["converted"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert prompts(name) == expected
    assert "read from the local cache" in caplog.text


def test_splits_are_those_that_datasets_finds(tmp_path, monkeypatch):
    names = ["train/a.jsonl", "train/b.jsonl", "test/c.jsonl", "pretraining/d.jsonl", "notes-eval.jsonl"]
    monkeypatch.setitem(BRANCHES, ("org/odd", "main"), {name: jsonl(name) for name in names})
    for name in names:
        (tmp_path / "odd" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "odd" / name).write_bytes(jsonl(name))
    theirs = datasets.load_dataset(str(tmp_path / "odd"), cache_dir=str(tmp_path / "cache"))
    assert {split: prompts(f"odd:{split}") for split in theirs} == {
        s: list(own["question"]) for s, own in theirs.items()
    }


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("card", r"hf:owner/name\[:config\]:split"),
        ("card:train", "several configs .* hf:org/card:main:train"),
        ("card:mian:train", "Did you mean 'main'"),
        ("card:main:tests", "Did you mean 'test'"),
        ("missing:train", "The hub has no data set org/missing"),
        ("gated:train", "Accept its terms"),
        ("archive:train", "has not converted it"),
    ],
)
def test_mistakes(name, message):
    with pytest.raises(TreadleError, match=message):
        prompts(name)


def test_a_failing_hub_never_gives_part_of_a_split(hub, tmp_path):
    prompts("card:main:train")
    hub.is_down = True
    assert prompts("card:main:train") == ["first", "second"]
    next(tmp_path.glob("*/snapshots/*/main/train-00001-*")).unlink()
    with pytest.raises(TreadleError, match="only 1 of the 2 shards"):
        prompts("card:main:train")
    for name in ("card:main:test", "plain:train"):
        with pytest.raises(TreadleError, match="not in the local cache"):
            prompts(name)


def test_a_split_that_the_hub_converted_in_part_is_read_with_a_warning(monkeypatch, caplog):
    monkeypatch.setitem(
        BRANCHES, ("org/script", "refs/convert/parquet"), {"default/partial-train/0000.parquet": parquet("some")}
    )
    assert prompts("script:train") == ["some"]
    assert "only the start" in caplog.text


def test_a_split_is_never_read_from_only_some_of_its_files(monkeypatch):
    monkeypatch.setitem(BRANCHES, ("org/mixed", "main"), {"train/a.jsonl": jsonl("a"), "train/b.jsonl.zst": b""})
    with pytest.raises(TreadleError, match="no files in a readable format"):
        prompts("mixed:train")


def test_a_cards_labels_and_options_mean_what_they_do_to_datasets(monkeypatch, tmp_path):
    card = b"""---
configs:
- {config_name: default, data_files: rows.csv, sep: "#", column_names: [question, label]}
dataset_info:
  features:
  - {name: question, dtype: string}
  - {name: label, dtype: {class_label: {names: {'0': 'no', '1': 'yes'}}}}
---
"""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", str(tmp_path / "built"))
    monkeypatch.setitem(
        BRANCHES, ("org/options", "main"), {"README.md": card, "rows.csv": b"Rain, or not?#1\nSun?#0\n"}
    )
    assert [(t.prompt, t.answer) for t in load_tasks("hf:org/options:train")] == [
        ("Rain, or not?", "yes"),
        ("Sun?", "no"),
    ]
