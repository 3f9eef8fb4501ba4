"""The real hub client against a small hub on loopback."""

import hashlib
import io
import json
import lzma
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import runs
from huggingface_hub import HfFileSystem, constants

import treadle
from treadle.data import load_tasks
from treadle.errors import TreadleError

CARD = b"""---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: [main/held.parquet]}
- config_name: other
  data_dir: other
- config_name: deep
  data_files: "other/**/*.parquet"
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
        "main/held.parquet": parquet("held"),
        "other/dev.parquet": parquet("other dev"),
        "other/train.parquet": parquet("other train"),
    },
    ("org/default", "main"): {
        "README.md": CARD.replace(b"config_name: main", b"config_name: main\n  default: true"),
        "main/train-0.parquet": parquet("train"),
        "main/held.parquet": parquet("default"),
        "other/train.parquet": parquet("other"),
    },
    ("org/plain", "main"): {
        "train.parquet": parquet("train"),
        "train.jsonl": jsonl("copy"),
        "test.parquet": parquet("t"),
    },
    ("org/pushed", "main"): {"data/test_hard-00000-of-00001.parquet": parquet("hard")},
    ("org/single", "main"): {"README.md": b"# No metadata", "rows.jsonl": jsonl("only")},
    ("org/script", "main"): {"script.py": b"", "raw/train.jsonl": jsonl("raw")},
    ("org/script", "refs/convert/parquet"): {"default/train/0000.parquet": parquet("converted")},
    ("org/single", "v1"): {"rows.jsonl": jsonl("earlier")},
    ("org/unconverted", "main"): {"unconverted.py": b""},
    ("org/gated", "main"): {"train.jsonl": jsonl("secret")},
}


def commit_of(files):
    return hashlib.sha1(repr(files).encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        route = r"(?:/api)?/datasets/(\w+/\w+)(?:/(revision|resolve|tree|paths-info)/([^/]+)/?(.*))?"
        repo, verb, revision, file = map(unquote, re.fullmatch(route, urlsplit(self.path).path).groups(""))
        asked = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()).get("paths", [])
        if self.server.is_down:
            return self.reply(503)
        branches = {name: files for (owner, name), files in BRANCHES.items() if owner == repo}
        files = (branches | {commit_of(each): each for each in branches.values()}).get(revision or "main")
        if files is None:
            return self.reply(404, error="RevisionNotFound" if branches else "RepoNotFound")
        commit = commit_of(files)
        if verb == "resolve":
            if repo == "org/gated":
                return self.reply(403, error="GatedRepo")
            return (
                self.reply(200, files[file], commit) if file in files else self.reply(404, b"", commit, "EntryNotFound")
            )
        entries = {str(up): {"type": "directory", "size": 0} for name in files for up in Path(name).parents[:-1]}
        entries |= {name: {"type": "file", "size": len(data)} for name, data in files.items()}
        if verb == "tree":
            if file and file not in entries:
                return self.reply(404, error="EntryNotFound")
            deep = "recursive=true" in self.path.lower()
            asked = [name for name in entries if Path(file) in Path(name).parents[: None if deep else 1]]
        listed = [entries[name] | {"path": name, "oid": commit} for name in asked if name in entries]
        info = {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.reply(200, json.dumps(listed if verb in ("tree", "paths-info") else info).encode())

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass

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
        if self.command != "HEAD":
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
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", endpoint)
        monkeypatch.setattr(
            datasets.config, "HUB_DATASETS_URL", endpoint + "/datasets/{repo_id}/resolve/{revision}/{path}"
        )
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", str(tmp_path / "built"))
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        HfFileSystem.clear_instance_cache()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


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
        ("single@v1:train", ["earlier"]),
        ("script:train", ["converted"]),
    ],
)
def test_layouts_online_and_then_from_the_cache(monkeypatch, caplog, name, expected):
    assert prompts(name) == expected
    go_offline(monkeypatch)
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
        ("card", r"hf:owner/name\[@revision\]\[:config\]:split"),
        ("card:train", "Config name is missing"),
        ("card:mian:train", "'mian' not found.*'main'"),
        ("card:main:tests", "Unknown split .*'test'"),
        ("single@v9:train", "has no revision 'v9'"),
        ("missing:train", "The hub has no data set org/missing"),
        ("gated:train", "Accept its terms"),
        ("unconverted:train", "has not converted it"),
    ],
)
def test_mistakes(name, message):
    with pytest.raises(TreadleError, match=message):
        prompts(name)


def test_a_failing_hub_gives_way_to_the_cache(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between its tries.
    prompts("card:main:train")
    hub.is_down = True
    HfFileSystem.clear_instance_cache()
    assert prompts("card:main:train") == ["first", "second"]
    with pytest.raises(TreadleError, match="not in the local cache"):
        prompts("plain:train")


def test_a_folder_of_the_same_name_is_not_taken_for_the_data_set(write, tmp_path, monkeypatch):
    write("org/single/train.jsonl", [{"prompt": "local"}])
    monkeypatch.chdir(tmp_path)
    assert prompts("single:train") == ["only"]
    assert prompts("single@v1:train") == ["earlier"]


def test_the_cache_never_stands_in_with_another_commit_or_split(monkeypatch):
    assert (prompts("single@v1:train"), prompts("single:train")) == (["earlier"], ["only"])
    go_offline(monkeypatch)
    with pytest.raises(TreadleError, match="the local cache gives another commit"):
        prompts("single@v1:train")
    with pytest.raises(TreadleError, match="not in the local cache"):
        prompts("plain:train")


def test_a_split_that_the_hub_converted_in_part_is_read_only_by_that_name(monkeypatch):
    monkeypatch.setitem(
        BRANCHES, ("org/script", "refs/convert/parquet"), {"default/partial-train/0000.parquet": parquet("some")}
    )
    with pytest.raises(TreadleError, match=r"only the start .* partial-train"):
        prompts("script:train")
    assert prompts("script:partial-train") == ["some"]


def test_a_split_is_read_from_all_of_its_files_however_they_are_packed(monkeypatch):
    files = {"train/a.jsonl": jsonl("a"), "train/b.jsonl.xz": lzma.compress(jsonl("b"))}
    monkeypatch.setitem(BRANCHES, ("org/mixed", "main"), files)
    assert prompts("mixed:train") == ["a", "b"]


def test_a_cards_labels_and_options_mean_what_they_do_to_datasets(monkeypatch, tmp_path):
    card = b"""---
configs:
- {config_name: default, data_files: rows.csv, sep: "#", column_names: [question, label], cache_dir: CHOSEN}
dataset_info:
  features:
  - {name: question, dtype: string}
  - {name: label, dtype: {class_label: {names: {'0': 'no', '1': 'yes'}}}}
---
"""
    monkeypatch.setitem(
        BRANCHES,
        ("org/options", "main"),
        {"README.md": card.replace(b"CHOSEN", bytes(tmp_path / "chosen")), "rows.csv": b"Rain, or not?#1\nSun?#0\n"},
    )
    assert [(t.prompt, t.answer) for t in load_tasks("hf:org/options:train")] == [
        ("Rain, or not?", "yes"),
        ("Sun?", "no"),
    ]
    assert not (tmp_path / "chosen").exists()


@pytest.mark.parametrize(
    ("file", "content", "answers"),
    [
        ("train.csv", b"prompt,answer\na,007\nb,None\nc,1.50\n", ["007", "None", "1.50"]),
        ("train.jsonl", b'{"prompt": "a", "answer": "2020-01-31"}\n', ["2020-01-31"]),
        ("train.jsonl", b'{"prompt": "a", "answer": 18}\n{"prompt": "b", "answer": "007"}\n', ["18", "007"]),
        ("train.jsonl", b'{"prompt": "a", "answer": 12345678901234567891}\n', ["12345678901234567891"]),
    ],
    ids=["csv", "dates", "mixed", "long"],
)
def test_text_stays_as_it_was_written(monkeypatch, file, content, answers):
    monkeypatch.setitem(BRANCHES, ("org/text", "main"), {file: content})
    assert [task.answer for task in load_tasks("hf:org/text:train")] == answers
    go_offline(monkeypatch)
    assert [task.answer for task in load_tasks("hf:org/text:train")] == answers


def test_a_run_keeps_the_commit_that_it_began_with(monkeypatch, run_config):
    began = BRANCHES["org/single", "main"]
    run_config["data"] = {"train": "hf:org/single:train@[:1]"}
    run = treadle.train(run_config, {"steps": 1})
    assert commit_of(began) in (run.path / "config.json").read_text()
    monkeypatch.setitem(BRANCHES, ("org/single", "old"), began)
    monkeypatch.setitem(BRANCHES, ("org/single", "main"), {"rows.jsonl": jsonl("moved")})
    assert prompts("single:train") == ["moved"]
    treadle.train(run_config, {"steps": 2})
    assert {record["prompt"] for record in runs.records(run.path)} == {"only"}
