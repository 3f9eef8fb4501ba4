"""What a run makes of its rows: the warm-up's columns, leaked prompts, copies, and the rows of earlier releases."""

import json
from pathlib import Path
from statistics import fmean, stdev

import pytest
import runs
import tiny

import treadle
from treadle import Task, TreadleError
from treadle.evaluation.evaluating import Evaluation
from treadle.evaluation.intervals import interval
from treadle.inputs.loading import load_inputs
from treadle.run.warmup import warmup_config

TICKET = {"text": "Lost card", "label": "urgent", "category": "cards", "response": "Sorry."}
COLUMNS = {"data.prompt_column": "text", "data.answer_column": "category"}


@pytest.fixture
def file(tmp_path):
    return lambda name, *rows: tiny.write_lines(tmp_path / f"{name}.jsonl", rows)


def test_the_warm_up_reads_the_runs_columns_where_its_rows_have_them(run_config, file):
    def first(source, **keys):
        changes = COLUMNS | {"data.train": file("tickets", TICKET), "warmup.data": source} | keys
        with load_inputs(warmup_config(treadle.load_config(run_config, changes)), evaluation=False) as inputs:
            return inputs.tasks[0].prompt, inputs.tasks[0].answer

    assert first(file("tickets", TICKET) + "@[:1]") == ("Lost card", "cards")
    assert first(file("more", {"text": "a", "label": "x", "category": "b"})) == ("a", "b")
    assert first(file("own", {"prompt": "a", "completion": "b"})) == ("a", "b")
    with pytest.raises(TreadleError, match=r"warmup\.answer_column"):
        first(file("both", TICKET))
    assert first(file("both", TICKET), **{"warmup.answer_column": "response"}) == ("Lost card", "Sorry.")


def test_a_run_refuses_columns_that_it_would_pass_over(run_config, file):
    def first(row, **keys):
        with load_inputs(treadle.load_config(run_config, {"data.train": file("rows", row)} | keys)) as inputs:
            return inputs.tasks[0].prompt

    quiz = {"prompt": "Which?", "choices": ["x", "y"], "answer": "x"}
    with pytest.raises(TreadleError, match="does not show 'choices'"):
        first(quiz)
    assert first(quiz, **{"data.show_columns": ["choices"]}) == "Which?\n\nA. x\nB. y"
    plain, held = {"prompt": "?", "answer": "1"}, {"data.eval": {"quiz": file("quiz", quiz)}}
    assert first(plain, **held, **{"data.show_columns": ["choices"]}) == "?"
    with pytest.raises(TreadleError, match=r'quiz.jsonl.* = \["passage", "choices"\]'):
        first(plain | {"passage": "Text"}, **held, **{"data.show_columns": ["passage"]})
    with pytest.raises(TreadleError, match="no column 'pasage'"):
        first(plain, **{"data.show_columns": ["pasage"]})
    brief = {"prompt": "?", "answer": "1", "chat_template_kwargs": {"enable_thinking": False}}
    with pytest.raises(TreadleError, match=r"Set chat\.options\.enable_thinking"):
        first(brief)
    assert first(brief, **{"chat.options": {"enable_thinking": False}}) == "?"


def test_leaked_prompts_are_counted_in_the_terminal_and_on_the_card(run_config, file, caplog, tmp_path):
    chat = [{"role": "system", "content": "Hi."}, {"role": "user", "content": "question 2"}]
    held = file("held", *({"prompt": prompt, "answer": "1"} for prompt in ("Question  1", chat, "new")))
    sets = {"held": held, "clean": f"{held}@[2:]"}
    run = treadle.train(run_config, {"steps": 1, "data.eval": sets, "data.prompt_suffix": " Go."})
    assert "2 of the 3 prompts of the evaluation set 'held'" in caplog.text
    assert {key: value for key, value in run.metrics[-1].items() if "leaked" in key} == {"eval/held/leaked": 2}
    card = (treadle.export(run.path, tmp_path / "export") / "README.md").read_text()
    assert "Leaked prompts: 2 of those in `held`" in card and card.count("Leaked") == 1


def test_a_prompt_of_the_warm_up_is_leaked_too(run_config, file):
    row, held = {"prompt": "caf\u00e9", "answer": "1"}, file("held", {"prompt": "cafe\u0301", "answer": "1"})
    for rows in (file("rows", row), [row]):
        with load_inputs(treadle.load_config(run_config, {"data.eval": {"held": held}, "warmup.data": rows})) as inputs:
            assert inputs.leaks == {"eval/held/leaked": 1}


@pytest.mark.parametrize("copies", [1, 32])
def test_copies_of_a_problem_add_no_certainty(copies):
    rows = [(Task(f"q{at}", "1", {"copy": copy}), float(at < 10)) for at in range(30) for copy in range(copies)]
    summary = Evaluation({"set": [(task, [tiny.trajectory(reward=r)]) for task, r in rows]}, 1.0).summary("set")
    assert (summary["score_low"], summary["score_high"]) == pytest.approx((0.192, 0.512), abs=1e-3)
    scores = [at / 7 for at in range(7)]
    spread = 1.959964 * stdev(scores) / 7**0.5
    found = interval((Task(str(score), "1"), score) for score in scores * copies)
    assert found == pytest.approx((fmean(scores) - spread, fmean(scores) + spread))


def as_released(run_config, *unknown, **record):
    """Takes from a run's config.json the keys that a release did not have or need."""
    path = Path(run_config["out"], "config.json")
    stored = json.loads(path.read_text()) | record
    stored.pop("fingerprints", None)
    for key in ("pinned", "encoding", "show_columns", "answer_column", *unknown):
        del stored["config"]["data"][key]
    path.write_text(json.dumps(stored))


def test_a_run_of_the_second_release_keeps_its_columns_and_its_encoding(run_config, tmp_path):
    (path := tmp_path / "rows.csv").write_bytes(
        "problem,label,final_answer,passage\nCafé?,easy,4,Text\n".encode("cp1252")
    )
    run_config["data"] = {"train": str(path), "eval": {"same": str(path)}}
    as_it_read = {"data.answer_column": "label", "data.encoding": "cp1252", "data.show_columns": []}
    treadle.train(run_config, as_it_read | {"steps": 1})
    as_released(run_config)
    scores = treadle.evaluate(run_config["out"], reward=lambda completion, answer: answer == "easy")
    assert scores["eval/same/score"] == 1
    for steps in (2, 3):
        run = treadle.train(run_config, {"steps": steps})
    assert {record["prompt"] for record in runs.records(run.path)} == {"Café?"}
    assert json.loads((run.path / "evals/step-000003.jsonl").read_text())["answer"] == "easy"
    with pytest.raises(TreadleError, match=r"data\.encoding"):
        treadle.train(run_config, {"out": str(tmp_path / "new")})


def test_a_run_of_the_first_release_keeps_reading_fewer_columns(run_config, file):
    row = {"instruction": "Add", "system": "Be brief.", "final_answer": "2"}
    run_config["data"] = {"train": file("rows", row)}
    treadle.train(run_config, {"steps": 1})
    digest = "d87c74cf0165012086e053ffe8670f22b32670bf6b5708f48989582eab53acf1"
    as_released(run_config, "drop_repeats", data_digest=digest)
    assert runs.records(treadle.train(run_config, {"steps": 2}).path)[-1]["prompt"] == "Add"
    file("rows", row | {"instruction": "Subtract"})
    with pytest.raises(TreadleError, match="training rows differ"):
        treadle.train(run_config, {"steps": 3})
