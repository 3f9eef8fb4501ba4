"""The layouts that people publish are read as they are."""

import io
import json
import sys

import datasets
import pytest
import templates
import tiny
from PIL import Image

from treadle import TreadleError, load_tasks
from treadle.data.demonstrations import Demonstrator

HI, YES, BRIEF = ({"role": r, "content": c} for r, c in (("user", "Hi"), ("assistant", "Yes"), ("system", "Be brief.")))
SKY = {"name": "sky", "parameters": {"type": "object", "properties": {}}}
CALL = {"name": "sky", "arguments": {"city": "Oslo"}}


def said(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


@pytest.fixture
def read(tmp_path):
    return lambda row, **options: load_tasks(tiny.write_lines(tmp_path / "rows.jsonl", [row]), **options)[0]


@pytest.mark.parametrize(
    ("row", "chat"),
    [
        ({"conversations": said(("human", "Hi"), ("gpt", "Yes"))}, [HI, YES]),
        ({"conversations": said(("system", "Be brief."), ("Human", "Hi"), ("GPT", "Yes"))}, [BRIEF, HI, YES]),
        ({"conversations": said(("user", "Hi"), ("assistant", "Yes")), "system": "Be brief."}, [BRIEF, HI, YES]),
        ({"conversations": json.dumps(said(("human", "Hi"), ("gpt", "Yes")))}, [HI, YES]),
        ({"conversations": [{"from": "human", "content": "Hi"}, {"role": "gpt", "value": "Yes"}]}, [HI, YES]),
        ({"conversation": [HI, YES], "model": "x"}, [HI, YES]),
        ({"messages": repr([HI, YES])}, [HI, YES]),
        ({"messages": [HI | {"role": "User"}, YES | {"role": "model"}]}, [HI, YES]),
        ({"request": {"messages": [HI]}, "response": {"choices": [{"message": YES}]}}, [HI, YES]),
        ({"body": {"messages": [HI]}, "response": {"body": {"choices": [{"message": YES}]}}}, [HI, YES]),
    ],
)
def test_a_chat_is_a_prompt_and_its_answer_or_a_demonstration(read, row, chat):
    task = read(row)
    assert (task.prompt, task.answer) == (chat[:-1], "Yes")
    assert read(row, supervised=True).prompt == chat


def test_sharegpts_calls_and_results(read):
    turns = said(("human", "Hi"), ("function_call", json.dumps(CALL)), ("observation", "rain"), ("gpt", "Yes"))
    task = read({"conversations": turns, "tools": json.dumps([SKY])}, supervised=True)
    calling = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    assert (task.prompt, task.tools) == ([HI, calling, {"role": "tool", "content": "rain"}, YES], [SKY])


def test_openais_first_form_of_tools(read):
    calling = {"role": "assistant", "content": None, "function_call": CALL}
    row = {"messages": [HI, calling, {"role": "function", "content": {"mm": 3}}, YES], "functions": [SKY]}
    task = read(row, supervised=True)
    assert task.prompt[2] == {"role": "tool", "content": '{"mm": 3}'}
    assert task.tools == [{"type": "function", "function": SKY}]


def test_alpacas_system_and_history(read):
    task = read(
        {"instruction": "Add", "input": "1 1", "output": "2", "system": "Be brief.", "history": [["Hi", "Yes"]]}
    )
    assert (task.prompt, task.answer) == ([BRIEF, HI, YES, {"role": "user", "content": "Add\n\n1 1"}], "2")
    assert read({"question": "Which?", "system": "linux"}).prompt == "Which?"


@pytest.mark.parametrize(
    ("row", "answer", "reply"),
    [
        ({"problem": "?", "solution": "Long.", "final_answer": "4"}, "4", "Long."),
        ({"question": "?", "Expected Answer": "4"}, "4", "4"),
        ({"query": "?", "response": "Long.", "target": "4"}, "4", "Long."),
    ],
)
def test_a_final_answer_is_graded_against_and_a_solution_imitated(read, row, answer, reply):
    assert (read(row).answer, read(row, supervised=True).answer) == (answer, reply)
    assert "4" in read(row).columns.values()


@pytest.mark.parametrize("blank", [{"final_answer": None}, {"final_answer": ""}, {}])
def test_a_blank_final_answer_gives_way(read, tmp_path, blank):
    row = {"problem": "?", "solution": "So 5."}
    tasks = load_tasks(tiny.write_lines(tmp_path / "two.jsonl", [row | {"final_answer": 0}, row | blank]))
    assert [task.answer for task in tasks] == ["0", "So 5."]
    assert (read(row | blank).answer, read(row | blank).columns) == ("So 5.", blank)
    assert read({"messages": [HI, YES]} | blank).answer == "Yes"


@pytest.mark.parametrize(
    ("columns", "gold"),
    [
        ({"label": "easy", "final_answer": "4"}, "4"),
        ({"Label": "easy", "Correct Answer": "4"}, "4"),
        ({"label": "easy", "final_answer": "", "solution": "So 4."}, "So 4."),
        ({"answer": "", "final_answer": "4"}, "4"),
        ({"answer": 4, "ground_truth": "4", "solution": "So 4.", "output": "5"}, "4"),
    ],
)
def test_a_column_that_is_named_as_the_answer_is_the_gold(read, caplog, columns, gold):
    assert (read({"problem": "2 + 2?"} | columns).answer, caplog.text) == (gold, "")


@pytest.mark.parametrize(
    ("first", "second", "supervised"),
    [
        ("answer", "final_answer", False),
        ("answer", "ground_truth", False),
        ("label", "solution", False),
        ("output", "target", False),
        ("answer", "solution", True),
        ("completion", "response", True),
    ],
)
def test_two_columns_that_could_each_be_the_answer_are_refused(read, first, second, supervised):
    row = {"problem": "?", first: "a", second: "b"}
    with pytest.raises(TreadleError, match=rf"line 1: .* '{first}' .* or '{second}' .*data\.answer_column"):
        read(row, supervised=supervised)
    assert read(row, supervised=supervised, answer_column=second).answer == "b"


def test_a_whole_chat_is_imitated_and_not_the_bare_answer_beside_it(read):
    row = {"problem": "Hi", "answer": "4", "solution": "So 4.", "messages": [HI, YES]}
    assert (read(row, supervised=True).prompt, read(row, supervised=True).answer) == ([HI, YES], "")
    assert (read(row).prompt, read(row).answer) == ("Hi", "4")
    for more, options in (({"completion": "No"}, {}), ({}, {"answer_column": "answer"})):
        with pytest.raises(TreadleError, match=r"data\.prompt_column"):
            read(row | more, supervised=True, **options)
    assert read(row, supervised=True, prompt_column="problem", answer_column="answer").answer == "4"


@pytest.mark.parametrize("label", ["False", "FALSE", " false", "0", "0.0"])
def test_a_false_label_in_a_csv_file_marks_a_bad_reply(write, label):
    path = write("a.csv", f"prompt,completion,label\nQ,Good reply,True\nQ,BAD reply,{label}\n")
    with pytest.raises(TreadleError, match="line 3: its label is false"):
        load_tasks(path, supervised=True)
    assert load_tasks(f"{path}@[:1]", supervised=True)[0].answer == "Good reply"


BROKEN = {"role": "assistant", "content": "", "tool_calls": [CALL | {"arguments": '{"city": "Os'}]}
RETRY = [HI, BROKEN, {"role": "tool", "content": "Bad JSON."}, YES]


def test_a_broken_call_may_be_in_a_prompt_and_is_shown_as_logged(read, tmp_path):
    task = read({"messages": RETRY})
    assert (task.prompt, task.answer) == (RETRY[:-1], "Yes")
    assert read({"messages": [HI, BROKEN], "answer": "4"}).prompt == [HI]
    chat = templates.chat_for(tmp_path / "chat", "qwen3")
    assert '{"name": "sky", "arguments": {"city": "Os}' in chat.decode(chat.encode(task.prompt))


@pytest.mark.parametrize("name", ["gemma3", "lfm2_2_5"])
def test_a_broken_call_is_refused_by_a_template_that_cannot_show_it(tmp_path, name):
    with pytest.raises(TreadleError):
        templates.chat_for(tmp_path, name).encode(RETRY[:-1])


def test_a_broken_call_is_never_a_target(read, tmp_path):
    with pytest.raises(TreadleError, match="line 1: its answer is a broken call"):
        read({"messages": [HI, BROKEN]})
    demonstrator = Demonstrator(templates.chat_for(tmp_path / "chat", "qwen3"))
    with pytest.raises(TreadleError, match="the arguments of sky must be a JSON object"):
        demonstrator.trajectories(read({"messages": RETRY}, supervised=True))


@pytest.mark.parametrize("save", ["to_parquet", "save_to_disk"])
def test_a_class_label_is_its_name(tmp_path, save):
    kinds = {"label": datasets.ClassLabel(names=["no", "yes"]), "topic": datasets.ClassLabel(names=["a", "b"])}
    rows = {"prompt": ["x", "y", "z"], "label": [1, 0, -1], "topic": [1, 1, 0]}
    data = datasets.Dataset.from_dict(rows, datasets.Features({"prompt": datasets.Value("string"), **kinds}))
    getattr(data, save)(path := str(tmp_path / "rows.parquet"))
    tasks = load_tasks(path)
    assert [task.answer for task in tasks] == ["yes", "no", ""]
    assert type(tasks[0].columns["topic"]) is int


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        (
            {"conversations": said(("narrator", "Hi"))},
            "line 1, column 'conversations', message 1: unknown role 'narrator'",
        ),
        ({"conversations": said(("human", "Hi"), ("function_call", "sky("))}, "line 1, .*message 2: not valid JSON"),
        ({"messages": [HI, YES | {"tool_calls": [{"id": "a"}]}]}, "line 1, .*message 2: a tool call needs a name"),
        ({"prompt": "Hi", "completion": "No", "label": False}, "line 1: its label is false"),
        ({"messages": [HI, YES], "label": False}, "line 1: its label is false"),
        ({"instruction": "Hi", "output": "No", "kto_tag": False}, "line 1: its kto_tag is false"),
    ],
)
def test_a_bad_row_is_named(read, row, fault):
    with pytest.raises(TreadleError, match=rf"rows\.jsonl, {fault}"):
        read(row, supervised=True)


@pytest.mark.parametrize("supervised", [False, True])
@pytest.mark.parametrize(
    "answer", [{"name": "Ann", "role": "nurse"}, [{"name": "Bo", "role": "user"}], {"from": "Ann", "value": 5}]
)
def test_a_record_in_an_answer_is_no_message(read, answer, supervised):
    assert json.loads(read({"prompt": "Extract.", "answer": answer}, supervised=supervised).answer) == answer


@pytest.mark.parametrize("prompt", ['[{"value": 1}, {"value": 2}]', '[{"from": "Oslo", "to": "Rome"}]'])
def test_a_prompt_of_other_records_stays_text(read, prompt):
    assert read({"prompt": prompt}).prompt == prompt


def test_code_under_functions_is_no_tool(read):
    assert read({"prompt": "Hi", "functions": "def f(parameters): ..."}).tools is None


def test_a_chat_beside_its_first_question_is_the_demonstration(read):
    row = {"prompt": "Hi", "messages": [HI, YES, HI, YES]}
    assert (read(row).prompt, read(row, supervised=True).prompt) == ("Hi", row["messages"])
    assert read(row | {"label": False}, supervised=True, answer_column="label", prompt_column="messages").answer == ""


def test_squads_answers_are_their_texts(read):
    row = {"context": "Ann won.", "question": "Who?", "answers": {"text": ["Ann"], "answer_start": [0]}}
    assert read(row, show_columns=["context"]).answer == '["Ann"]'


@pytest.mark.parametrize(
    ("columns", "prompt"),
    [
        ({"passage": "Ann won."}, "Ann won.\n\nWhich?"),
        ({"Contexts": ["One.", "Two."]}, "One.\n\nTwo.\n\nWhich?"),
        ({"choices": ["Lyon", 7]}, "Which?\n\nA. Lyon\nB. 7"),
        ({"choices": "['Lyon', 'Paris']"}, "Which?\n\nA. Lyon\nB. Paris"),
        ({"choices": {"text": ["Lyon", "Paris"], "label": ["1", "2"]}}, "Which?\n\n1. Lyon\n2. Paris"),
        ({"options": {"X": "Lyon", "Y": "Paris"}, "article": "Go."}, "Go.\n\nWhich?\n\nX. Lyon\nY. Paris"),
        ({"options": "a) 12, b) 13"}, "Which?\n\na) 12, b) 13"),
        ({"option1": "Lyon", "option2": "Paris"}, "Which?\n\nA. Lyon\nB. Paris"),
        (dict(zip("ABCD", "1234", strict=True)), "Which?\n\nA. 1\nB. 2\nC. 3\nD. 4"),
    ],
)
def test_a_passage_or_choices_are_refused_until_they_are_shown_or_waived(read, columns, prompt):
    row = {"question": "Which?", "answer": "A"} | columns
    with pytest.raises(TreadleError, match=r"line 1: the prompt does not show .*data\.show_columns"):
        read(row)
    assert read(row, show_columns=list(columns)).prompt == prompt
    assert read(row, show_columns=[]).prompt == "Which?"


def test_every_row_is_checked_for_choices_that_it_does_not_show(write, command):
    rows = [{"question": "Which? A) x B) y", "choices": ["x", "y"]}, {"question": "Which?", "choices": ["x", "y"]}]
    path = write("a.jsonl", rows)
    assert command("data", f"{path}@[:1]")[0] == 0
    assert "line 2: the prompt does not show 'choices'" in " ".join(command("data", path)[2].split())
    assert json.loads(command("data", f"{path}@[1:]", "--show-columns", "choices")[1])["prompt"].endswith("B. y")
    assert json.loads(command("data", f"{path}@[1:]", "--show-columns", "")[1])["prompt"] == "Which?"


def test_a_picture_under_another_name_is_refused_until_it_is_shown(read, tmp_path):
    Image.new("RGB", (1, 1)).save(tmp_path / "a.png")
    row = {"question": "What?", "answer": "4", "image_path": "a.png"}
    with pytest.raises(TreadleError, match="does not show 'image_path'"):
        read(row)
    shown = read({"question": "What?", "image": "a.png"}).prompt
    assert read(row, show_columns=["image_path"]).prompt == shown
    assert read({"question": "What?", "images": '["a.png"]'}).prompt == shown


def test_a_label_beside_a_finished_chat_is_not_taken_for_its_gold(read):
    row = {"messages": [HI, YES], "label": "easy"}
    with pytest.raises(TreadleError, match=r"last message, or 'label' .*data\.answer_column"):
        read(row)
    assert read(row, answer_column="label").answer == "easy"
    assert read(row | {"label": "Yes"}).answer == "Yes"


def test_ms_swifts_layouts_keep_their_system_message_and_history(read):
    pair, chat = {"human": "Hi", "assistant": "Yes"}, [BRIEF, HI, YES, HI]
    assert read({"system": "Be brief.", "conversation": [pair, pair]}, supervised=True).prompt == [*chat, YES]
    for history in ([["Hi", "Yes"]], "[['Hi', 'Yes']]"):
        task = read({"system": "Be brief.", "history": history, "query": "Hi", "response": "No"}, supervised=True)
        assert (task.prompt, task.answer) == (chat, "No")


@pytest.mark.parametrize("row", [{"prompt": "<image>?", "image": "gone"}, {"prompt": "?", "image": "iVBOR" + "w" * 40}])
def test_an_image_that_cannot_be_shown_is_refused(read, row):
    with pytest.raises(TreadleError, match="neither an image file that exists nor a data URL"):
        read(row)


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [(["data", "-"], "prompt"), (["data", "-@[:1]"], "prompt"), (["score", "-", "--reward", "math"], "reward")],
)
def test_a_dash_reads_standard_input(command, monkeypatch, arguments, shown):
    row = b'{"prompt": "2 + 2?", "completion": "4", "answer": "4"}\n'
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(row)))
    status, output, _ = command(*arguments)
    assert (status, json.loads(output)[shown]) == (0, {"prompt": "2 + 2?", "reward": 1}[shown])
