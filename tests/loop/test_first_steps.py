"""The demo and the tutorial, on the real model."""

import json
import re
import shlex
from pathlib import Path

import pytest
import runs
import tiny

TUTORIAL = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()


@pytest.mark.slow
def test_the_tutorial_as_typed_teaches_a_real_model_and_exports_it(command, tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    printed = {}
    for line in "".join(re.findall(r"```sh\n(.*?)```", TUTORIAL, re.DOTALL)).splitlines():
        program, *words = shlex.split(line)
        if program == "cd":
            monkeypatch.chdir(*words)
        else:
            status, printed[words[0]], _ = command(*words)
            assert status == 0, line
    scores = [
        line["eval/test/score"]
        for line in tiny.read_lines(Path("runs/run/metrics.jsonl").read_text())
        if "eval/test/score" in line
    ]
    assert scores[0] < 0.3 and scores[-1] >= 0.9 and runs.last_step("runs/run") < 30
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []
    exec(re.search(r"```py\n(.*?)```", TUTORIAL, re.DOTALL)[1], {})
    # The run stops at a score of 0.9, so this one answer may have a word too many.
    answer = json.loads(printed["sample"])["completion"].strip()
    assert answer.startswith("Lima") and capsys.readouterr().out.strip() == answer


def test_init_writes_over_nothing(command, tmp_path):
    (tmp_path / "test.csv").write_text("mine")
    status, _, said = command("init", tmp_path)
    assert status == 1 and "exists already" in " ".join(said.split())
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("test.csv", "mine")]
