"""Files that are read in blocks, and those that do not fit."""

import gzip
import itertools
import json

import pytest
import tiny

import treadle
from treadle import TreadleError
from treadle.chat import Chat
from treadle.data import read_rows, sources
from treadle.data.readers import decoding

ROWS = [{"prompt": f"é question\n{index}", "answer": str(index)} for index in range(60)]
FILES = {
    "a.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in ROWS),
    "spread.jsonl": "".join(json.dumps(row, indent=2) + "\n\n" for row in ROWS),
    "a.json": json.dumps(ROWS, indent=2),
    "a.csv": "A title\nprompt;answer\n" + "".join(f'"{row["prompt"]}";{row["answer"]}\n' for row in ROWS),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_blocks_give_the_rows_and_lines_of_the_whole(tmp_path, monkeypatch, name, encoding):
    (path := tmp_path / name).write_bytes(FILES[name].encode(encoding))
    whole = read_rows(str(path), encoding="cp1252")
    for size in (64, 101):
        monkeypatch.setattr(decoding, "BLOCK_BYTES", size)
        assert read_rows(str(path), encoding="cp1252") == whole and [row.values for row in whole] == ROWS


@pytest.mark.parametrize(("name", "fault"), [("a.jsonl", b"{oops\n"), ("a.jsonl", b"\0\n"), ("a.csv", b"1;2;3\n")])
def test_a_slice_stops_the_read_and_a_late_fault_has_its_line(tmp_path, monkeypatch, name, fault):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 64)
    (path := tmp_path / f"{name}.gz").write_bytes(gzip.compress(FILES[name].encode() + fault))
    assert [row.index for row in read_rows(f"{path}@[5:8]")] == [5, 6, 7]
    with pytest.raises(TreadleError, match=f"line {FILES[name].count(chr(10)) + 1}:"):
        read_rows(str(path))


def test_what_must_be_read_whole_is_refused_by_name_if_memory_is_short(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 2**10)
    monkeypatch.setattr(decoding, "free_host_memory", lambda: 2**16)
    (path := tmp_path / "big.json.gz").write_bytes(gzip.compress(json.dumps(ROWS * 100).encode()))
    with pytest.raises(TreadleError, match=r"big.json.gz has to be read whole.*JSON lines"):
        read_rows(str(path))


def test_an_array_on_one_line_may_be_longer_than_any_row(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 64)
    monkeypatch.setattr(decoding, "LONGEST_LINE", 128)
    (path := tmp_path / "a.jsonl").write_text(json.dumps(ROWS))
    assert [row.values for row in read_rows(str(path))] == ROWS


def test_rows_that_fill_memory_are_refused_with_a_slice(run_config, monkeypatch):
    monkeypatch.setattr(sources, "free_host_memory", lambda: 2**24)

    def endless():
        return ({"prompt": f"{index:10000}"} for index in itertools.count())

    with pytest.raises(TreadleError, match=r"does not fit in memory.*@\[:\d+\]"):
        treadle.train(run_config, {"data.train": endless})


@pytest.mark.parametrize("changes", [{}, {"algorithm": {"preset": "sft"}, "rollout": {}}], ids=["rl", "supervised"])
def test_a_huge_prompt_is_refused_by_line_without_being_tokenized(run_config, tmp_path, monkeypatch, changes):
    rows = [{"prompt": "short", "answer": "1"}, {"prompt": "word " * 3_000_000, "answer": "1"}]
    tokenize, seen = Chat.encode_text, []
    monkeypatch.setattr(
        Chat, "encode_text", lambda chat, text, *rest: seen.append(len(text)) or tokenize(chat, text, *rest)
    )
    config = {key: value for key, value in run_config.items() if key != "reward" or not changes} | changes
    with pytest.raises(TreadleError, match=r"huge.jsonl, line 2: the \w+ is about \d{7,8} tokens"):
        treadle.train(config, {"data.train": tiny.write_lines(tmp_path / "huge.jsonl", rows)})
    assert sum(seen) < 300_000
