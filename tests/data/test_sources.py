import io
import subprocess
import sys
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from treadle.data import load_tasks, read_rows, resolve_source, source_exists
from treadle.errors import TreadleError

ROWS = [{"prompt": f"q{n}", "answer": n} for n in range(5)]


def values(source):
    return [row.values for row in read_rows(str(source))]


def tool_row(**arguments):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    return {
        "messages": [{"role": "user", "content": "q"}, call, {"role": "tool", "content": "done"}],
        "tools": [{"name": "f", "parameters": {name: {"type": "string"} for name in arguments}}],
    }


@pytest.mark.parametrize("storage", ["jsonl", "parquet", "parquet with mixed types", "save_to_disk"])
def test_rows_borrow_no_keys_or_types(tmp_path, write, storage):
    rows, source = [tool_row(city="Oslo"), tool_row(days=3)], str(tmp_path / "a.parquet")
    if storage == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), source)
    else:
        rows.append(tool_row(days="three"))
        dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
        if storage == "jsonl":
            source = write("a.jsonl", rows)
        elif storage == "save_to_disk":
            dataset.save_to_disk(source := str(tmp_path / "saved"))
        else:
            dataset.to_parquet(source)
    assert [{"messages": task.prompt, "tools": task.tools} for task in load_tasks(source)] == rows


def test_parquet_numbers_and_maps_read_as_written(tmp_path):
    columns = {
        "prompt": ["a", "b", "c"],
        "answer": pa.array([18, 0.1, None], pa.float32()),
        "scores": pa.array([[("x", 1)], [], None], pa.map_(pa.string(), pa.int8())),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    tasks = load_tasks(str(tmp_path / "a.parquet"))
    assert [task.answer for task in tasks] == ["18", "0.1", ""]
    assert [task.columns for task in tasks] == [{"scores": {"x": 1}}, {"scores": {}}, {}]


@pytest.mark.parametrize(
    ("bounds", "indices"),
    [("1:3", [1, 2]), (" :2", [0, 1]), ("-2:", [3, 4]), ("3:-1", [3]), ("3:99", [3, 4]), ("4:1:-2", [4, 2])],
)
def test_slices_are_pythons_and_keep_the_row_index(write, bounds, indices):
    tasks = load_tasks(f"{write('me@[home]/a.jsonl', ROWS)}@[{bounds}]")
    assert [(task.row, task.answer) for task in tasks] == [(index, str(index)) for index in indices]


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("@[5:9]", "selects none of the 5 rows"),
        ("@[2:2]", "selects none"),
        ("@[:0]", "selects none"),
        ("@[3]", "is not a slice"),
        ("@[::0]", "is not a slice"),
        ("@[0:2", "is not a slice"),
        ("l", r"Did you mean .*train\.jsonl\?"),
    ],
)
def test_mistyped_sources(write, ending, message):
    with pytest.raises(TreadleError, match=message):
        read_rows(write("train.jsonl", ROWS) + ending)


def test_a_bare_hub_name_shows_the_hub_form(tmp_path):
    for source in ("openai/gsm8k", resolve_source("openai/gsm8k", tmp_path)):
        with pytest.raises(TreadleError, match="hf:openai/gsm8k:train"):
            read_rows(source)


def test_saved_data_sets(tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path, num_shards={"train": 2})
    (tmp_path / "train/cache-1.arrow").write_bytes(b"left by a map")
    assert values(tmp_path / "train") == ROWS
    with pytest.raises(TreadleError, match=r"Name one of: .*train"):
        values(tmp_path)


def test_shards_are_read_in_numeric_order(tmp_path, write):
    write("part10.jsonl", ROWS[2:])
    write("part2.jsonl", ROWS[:2])
    write(".cache/part1.jsonl", ROWS)
    write("dataset_info.json", "{}")
    assert values(tmp_path) == ROWS


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train.jsonl", "test.jsonl"], "mixes splits or formats"),
        (["a.jsonl", "a.csv"], "mixes splits or formats"),
        (["a-00000-of-00002.jsonl"], "only 1 of the 2 shards"),
        (["README.md"], "holds no data files"),
    ],
)
def test_doubtful_folders_are_refused(tmp_path, write, names, message):
    for name in names:
        write(name, ROWS)
    with pytest.raises(TreadleError, match=message):
        values(tmp_path)


FUNCTIONS = """
def listed():
    return [{"prompt": "q"}]

def endless():
    row = {"n": 0}
    while True:
        yield row
        row["n"] += 1

def failing():
    yield {"prompt": "q"}
    raise KeyError("oops")

def forgetful():
    pass
"""


def test_functions(write):
    path = write("tasks.py", FUNCTIONS)
    assert values(f"{path}:listed") == [{"prompt": "q"}]
    assert values(f"{path}:endless@[1:3]") == [{"n": 1}, {"n": 2}]
    with pytest.raises(TreadleError, match="failing failed at row 2: KeyError: 'oops'"):
        values(f"{path}:failing")
    with pytest.raises(TreadleError, match="forgetful returned None"):
        values(f"{path}:forgetful")


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO('{"completion": "é"}\n'.encode()), "ascii"))
    (row,) = read_rows("-")
    assert (row.values, row.where) == ({"completion": "é"}, "standard input, line 1")


@pytest.mark.parametrize(
    ("source", "resolved"),
    [
        ("a.csv@[0:2]", "/base/a.csv@[0:2]"),
        ("gen/tasks.py:rows@[:9]", "/base/gen/tasks.py:rows@[:9]"),
        ("/data/a.csv", "/data/a.csv"),
        ("~/a.csv", f"{Path.home()}/a.csv"),
        ("hf:openai/gsm8k:main:train@[:9]", "hf:openai/gsm8k:main:train@[:9]"),
        ("-", "-"),
    ],
)
def test_resolve_source(source, resolved):
    assert resolve_source(source, Path("/base")) == resolved


def test_source_exists(write):
    path = write("tasks.py", "")
    assert source_exists(f"{path}:rows@[:2]") and source_exists("hf:a/b:train")
    assert not source_exists(f"{path}.csv") and not source_exists("")


def test_text_files_need_no_heavy_import(write):
    code = "import sys, treadle.data as data; data.load_tasks(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, write("a.jsonl", ROWS)], text=True).split()
    assert {"pyarrow", "huggingface_hub", "torch"}.isdisjoint(modules)
