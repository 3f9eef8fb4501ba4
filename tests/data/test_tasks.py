import itertools
import json

import msgspec
import numpy as np
import pytest

from treadle.data import DataConfig, answer_text, load_tasks, read_rows
from treadle.errors import TreadleError
from treadle.types import Task

pytestmark = pytest.mark.quick


def says(role, content):
    return {"role": role, "content": content}


CHAT = [says("user", "q")]


@pytest.fixture
def load(write):
    return lambda *rows, **options: load_tasks(write("a.jsonl", list(rows)), **options)


def test_a_task_carries_its_other_columns_and_its_place(write):
    path = write("a.jsonl", [{"prompt": "x"}, {"Level": 3, "Question ": "q", "ANSWER": 18, "hint": None}])
    assert load_tasks(f"{path}@[1:]") == [Task("q", "18", {"Level": 3, "hint": None}, None, 1, f"{path}, line 2")]


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"problem": "q", "solution": "long", "answer": "a"}, "q", "a"),
        ({"input": "q", "label": True}, "q", "true"),
        ({"prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": "a"}}, CHAT, "a"),
        ({"prompt": "q", "reward_model.ground_truth": "a"}, "q", "a"),
        ({"messages": json.dumps(CHAT), "answer": None}, CHAT, ""),
        ({"prompt": json.dumps(CHAT)}, CHAT, ""),
        ({"prompt": "[1, 2]"}, "[1, 2]", ""),
        ({"messages": [*CHAT, says("assistant", "a")]}, CHAT, "a"),
        ({"messages": [*CHAT, says("assistant", [{"type": "text", "text": "a"}])]}, CHAT, "a"),
        ({"instruction": "Add.", "input": "1 2", "output": "3"}, "Add.\n\n1 2", "3"),
        ({"instruction": "Add.", "context": "1 2"}, "Add.\n\n1 2", ""),
        ({"instruction": "Sing.", "input": "", "output": "la"}, "Sing.", "la"),
    ],
)
def test_usual_columns_are_recognised(load, caplog, row, prompt, answer):
    (task,) = load(row)
    assert (task.prompt, task.answer, caplog.text) == (prompt, answer, "")


def test_rows_may_use_different_names(load):
    tasks = load({"prompt": "q", "answer": "a"}, {"messages": CHAT, "label": "b"})
    assert [(task.prompt, task.answer) for task in tasks] == [("q", "a"), (CHAT, "b")]


def test_a_row_without_its_answer_does_not_borrow_another_column(load):
    tasks = load({"prompt": "q", "answer": "a", "label": "easy"}, {"prompt": "q", "label": "hard"})
    assert [(task.answer, task.columns) for task in tasks] == [("a", {"label": "easy"}), ("", {"label": "hard"})]


def test_two_prompts_that_say_different_things_are_refused(load):
    row = {"question": "q", "input": "passage"}
    with pytest.raises(TreadleError, match=r"in 'question' or in 'input'.*data\.prompt_column"):
        load(row)
    assert load(row, prompt_column="question")[0].prompt == "q"
    assert load(row, show_columns=["input"])[0].prompt == "passage\n\nq"
    assert load({"prompt": "Solve: 1 + 1", "problem": "1 + 1"})[0].prompt == "Solve: 1 + 1"


def test_a_final_reply_never_leaks_into_the_prompt(load, caplog):
    (task,) = load({"messages": [*CHAT, says("assistant", "so, 4")], "answer": 4})
    assert (task.prompt, task.answer) == (CHAT, "4")
    assert "It is left out" in caplog.text


def test_the_config_passes_every_setting(write):
    path = write("a.jsonl", [{"prompt": "no", "item": {"Text": "q", "golds": ["a", "b"]}}])
    config = DataConfig(
        train=path, prompt_column="item.text", answer_column="item.golds.1", system_prompt="s", prompt_suffix="!"
    )
    (task,) = config.load(config.train)
    assert (task.prompt, task.answer) == ([says("system", "s"), says("user", "q!")], "b")


def test_a_column_chosen_as_the_prompt_is_not_also_the_answer(load):
    assert load({"solution": "q"}, prompt_column="solution")[0].answer == ""


def test_added_text_joins_the_system_message_and_the_last_user_message(load):
    part = {"type": "text", "text": "c"}
    chat = [says("system", "own"), says("user", "a"), says("assistant", "b"), says("user", [part])]
    (task,) = load({"messages": chat}, system_prompt="s", prompt_suffix="!")
    assert task.prompt == [says("system", "s\n\nown"), *chat[1:3], says("user", [part, {"type": "text", "text": "!"}])]


def test_messages_and_tools_in_csv_cells(write):
    cells = [json.dumps(value).replace('"', '""') for value in (CHAT, [{"name": "f"}])]
    first, second = load_tasks(write("a.csv", 'Messages,Tools\n"{0}","{1}"\n"{0}",\n'.format(*cells)))
    assert (first.prompt, first.tools, first.columns, second.tools) == (CHAT, [{"name": "f"}], {}, None)


@pytest.mark.parametrize("number", ["18", "18.0", "1.50", "1e3", "-0.00001", "0.12345678901234567890123"])
def test_json_numbers_keep_their_spelling(write, number):
    path = write("a.jsonl", f'{{"prompt": "q", "answer": {number}, "weights": [0.5]}}')
    (task,) = load_tasks(path)
    assert task.answer == answer_text(read_rows(path)[0].values["answer"]) == number
    assert msgspec.json.encode(task.columns) == b'{"weights":[0.5]}'


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, ""),
        (float("nan"), ""),
        (" a ", " a "),
        (0, "0"),
        (100.0, "100"),
        (1e-7, "0.0000001"),
        (np.float64(2.5), "2.5"),
        (False, "false"),
        (["é", 1], '["é", 1]'),
        ({"a": None}, '{"a": null}'),
    ],
)
def test_answer_text(value, text):
    assert answer_text(value) == text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": " "}, "the prompt is empty"),
        ({"prompt": None}, "the prompt is empty"),
        ({"prompt": 7}, "must be text or a list of messages"),
        ({"answer": "a"}, "has no 'prompt'"),
        ({"messages": []}, "the prompt is empty"),
        ({"messages": [says("user", ""), says("assistant", "a")]}, "no user message has content"),
        ({"messages": [{"speaker": "human", "text": "q"}]}, "message 1: a message must look like"),
        ({"messages": [*CHAT, says("asistant", "a")]}, "message 2: unknown role .* Did you mean 'assistant'"),
        ({"messages": [says("user", None)]}, '"content" must be text'),
        ({"prompt": str(CHAT).replace(", ", " ")}, "not valid JSON"),
        ({"prompt": "q", "tools": ["hammer"]}, "expected a list of tool schemas"),
    ],
)
def test_bad_rows_are_named_with_the_cause(load, row, message):
    with pytest.raises(TreadleError, match=f"a.jsonl, line 2.*{message}"):
        load({"prompt": "fine"}, row)


def test_an_unknown_column_gets_the_nearest_name(load):
    with pytest.raises(TreadleError, match=r"data\.answer_column names\. Did you mean 'meta\.gold'"):
        load({"prompt": "q", "meta": {"gold": 1}}, answer_column="meta.glod")


@pytest.mark.parametrize("extra", [{}, {"Level": 1.5}, {"system_prompt": "Be brief."}, {"solution": "Since"}])
@pytest.mark.parametrize("names", [("prompt", "answer"), ("Question", "final_answer"), ("query", "ground_truth")])
def test_the_quick_way_through_simple_rows_gives_the_same_tasks(tmp_path, monkeypatch, names, extra):
    prompts, answers = (
        ["Hi", " é\n", '[{"role": "user", "content": "Hi"}]', "[1]"],
        ["7", 7, 0, " ", "", 1.50, None, True],
    )
    rows = [dict(zip(names, pair, strict=True)) | extra for pair in itertools.product(prompts, answers)]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    quick = load_tasks(str(path))
    monkeypatch.setattr("treadle.data.tasks._simple_columns", lambda *_: None)
    assert quick == load_tasks(str(path))
