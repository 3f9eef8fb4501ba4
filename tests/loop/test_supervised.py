import pytest
import runs
import tiny
import torch

import treadle
from treadle import Task, TreadleError
from treadle.chat import Chat, ChatConfig
from treadle.data.demonstrations import Demonstrator

CALL = {"type": "function", "function": {"name": "look_up", "arguments": {"x": 1}}}
CALLING = tiny.TEMPLATE.replace("m.content", "m.content or m.tool_calls[0].function.name")
FORGETTING = tiny.TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def shown(model, task, template=None, folder=None):
    """Each part's text, with brackets around what trains."""
    if template:
        (folder / "template.jinja").write_text(template)
    reader = Chat(model, ChatConfig(template=str(folder / "template.jinja")) if template else None)
    return [marked(reader, part.tokens.tolist(), part.mask) for part in Demonstrator(reader).trajectories(task)]


def marked(reader, tokens, mask):
    return "".join(
        f"[{reader.decode([token])}]" if trains else reader.decode([token])
        for token, trains in zip(tokens, mask, strict=True)
    ).replace("][", "")


@pytest.fixture
def sft(run_config, tmp_path):
    rows = [{"messages": chat(f"q{index}", "yes" * (index + 1), "sure?", "no")} for index in range(4)]
    data = {"train": tiny.write_lines(tmp_path / "chats.jsonl", rows)}
    del run_config["reward"]
    return run_config | {"data": data, "rollout": {"prompts": 4}, "algorithm": {"preset": "sft"}}


def test_the_loss_is_that_of_transformers_and_falls(sft, tiny_oracle, tmp_path, command):
    sft["data"]["eval"] = {"same": sft["data"]["train"]}
    status, _, messages = command("train", runs.write_toml(tmp_path / "c.toml", sft))
    run, tokenizer, total, count = treadle.train(sft), tiny.make_tokenizer(), 0, 0
    for index in range(4):
        texts = [f"<s>u:q{index}<eot>\na:", "yes" * (index + 1) + "<eot>", "\nu:sure?<eot>\na:", "no<eot>"]
        pieces = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
        labels = torch.tensor([[token if at % 2 else -100 for at, piece in enumerate(pieces) for token in piece]])
        loss = tiny_oracle(torch.tensor([[token for piece in pieces for token in piece]]), labels=labels).loss
        total, count = total + float(loss) * int((labels >= 0).sum()), count + int((labels >= 0).sum())
    first = runs.steps(run)[0]
    assert (first["train/loss"], first["tokens/trained"]) == (pytest.approx(total / count, abs=1e-4), count)
    assert run.metrics[0]["eval/same/loss"] == pytest.approx(total / count, abs=1e-4)
    assert run.metrics[-1]["eval/same/loss"] < total / count - 0.5
    assert not [key for key in first if key.startswith(("reward/", "gap/", "staleness/"))]
    assert [runs.steps(run)[-1][f"ledger/{key}"] for key in ("started", "trained")] == [16, 16]
    assert status == 0 and "step 4/4  loss " in messages and "eval/same/loss" in messages
    assert len(tiny.read_lines(command("rollouts", run.path)[1])) == 16
    assert "--reward" in command("eval", run.path)[2]


def test_a_resumed_run_equals_an_unbroken_one(sft, tmp_path):
    sft["rollout"]["prompts"] = 3
    treadle.train(sft, {"steps": 2})
    runs.assert_same_run(treadle.train(sft).path, treadle.train(sft, {"out": str(tmp_path / "unbroken")}).path)


def test_the_mask_on_a_real_template():
    (text,) = shown(tiny.REAL_MODEL, Task(chat("Hi", "Hello there.", "2+2?", "4")))
    assert text.startswith("<|im_start|>system\n")
    assert text.partition("<|im_end|>\n")[2] == (
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n[Hello there.<|im_end|>]\n"
        "<|im_start|>user\n2+2?<|im_end|>\n<|im_start|>assistant\n[4<|im_end|>]"
    )


def test_tool_calls_train_and_their_results_do_not(tiny_folder, tmp_path):
    calling = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    task = Task([*chat("q"), calling, {"role": "tool", "content": "7"}], answer="seven")
    call = '<tool_call>{"name": "look_up", "arguments": {"x": 1}}</tool_call>'
    expected = [f"<s>u:q<eot>\na:[{call}<eot>]\nt:7<eot>\na:[seven<eot>]"]
    # One template knows nothing of calls, and the other would lose their arguments.
    assert shown(tiny_folder, task) == shown(tiny_folder, task, CALLING, tmp_path) == expected


def test_each_reply_trains_once_under_the_history_that_would_prompt_it(sft, tiny_folder, tmp_path):
    messages = chat("q", "hm|x", "r", "so|y")
    assert shown(tiny_folder, Task(messages), FORGETTING, tmp_path) == [
        "<s>u:q<eot>\na:[hm|x<eot>]",
        "<s>u:q<eot>\na:x<eot>\nu:r<eot>\na:[so|y<eot>]",
    ]
    changes = {"data.train": tiny.write_lines(tmp_path / "one.jsonl", [{"messages": messages}]), "steps": 1}
    (line,) = treadle.train(sft, changes | {"chat.template": str(tmp_path / "template.jinja")}).metrics
    assert (line["tokens/trained"], line["ledger/trained"]) == (40, 4)
    thinking = tiny.TEMPLATE.replace("%}a:", "%}a:<think>")
    assert shown(tiny_folder, Task(chat("q", "r")), thinking, tmp_path) == [
        "<s>u:q<eot>\na:<think>[\n</think>\n\nr<eot>]"
    ]


def test_a_greeting_that_opens_a_chat_is_context(tiny_folder):
    messages = [{"role": "assistant", "content": "hi"}, *chat("q", "r")]
    assert shown(tiny_folder, Task(messages)) == ["<s>a:hi<eot>\nu:q<eot>\na:[r<eot>]"]


@pytest.mark.parametrize(
    ("row", "template", "expected"),
    [
        ({"prompt": "q", "answer": 7}, "model", "<s>u:q<eot>\na:[7<eot>]"),
        ({"prompt": chat("q"), "completion": chat("", "r")[1:]}, "model", "<s>u:q<eot>\na:[r<eot>]"),
        ({"messages": chat("q", "r", "thanks")}, "model", "<s>u:q<eot>\na:[r<eot>]"),
        ({"messages": chat("q", "it is 7"), "answer": 7}, "model", "<s>u:q<eot>\na:[it is 7<eot>]"),
        ({"prompt": "a", "completion": "b"}, "none", "<s>a[b</s>]"),  # Together they would be the one token `ab`.
    ],
)
def test_layouts(sft, tiny_model, tmp_path, row, template, expected):
    changes = {"data.train": tiny.write_lines(tmp_path / "row.jsonl", [row]), "chat.template": template, "steps": 1}
    record = runs.records(treadle.train(sft, changes).path)[0]
    assert marked(tiny_model.chat, record["tokens"], record["mask"]) == expected


def test_a_reward_grades_the_evaluation_sets(sft):
    changes = {"data.eval": {"same": sft["data"]["train"]}, "rollout.max_tokens": 2, "steps": 1}
    run = treadle.train(sft, changes | {"reward": lambda completion, answer: answer == "no"})
    assert run.metrics[-1]["eval/same/score"] == 1


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("rollout.group_size", 4),
        ("rollout.temperature", 0.5),
        ("rollout.max_staleness", 1),
        ("rollout.max_tokens", 9),
        ("queue.source", "outside"),
        ("reward", "exact"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(sft, key, value):
    with pytest.raises(TreadleError, match=f"no use for {key}"):
        treadle.load_config(sft, {key: value})


@pytest.mark.parametrize(
    ("answer", "message"),
    [("", "it has nothing to train on"), ("x" * 600, "the row is 609 tokens"), ("x<eot>y", "a reply holds the stop")],
    ids=["empty", "long", "stop"],
)
def test_bad_rows_are_named_up_front(sft, tmp_path, answer, message):
    file = tiny.write_lines(tmp_path / "bad.jsonl", [{"prompt": "q", "answer": text} for text in ("fine", answer)])
    with pytest.raises(TreadleError, match=f"bad.jsonl, line 2: {message}"):
        treadle.train(sft, {"data.train": file})
    assert not (tmp_path / "run").exists()


def test_long_rows_can_be_left_out(sft, caplog):
    run = treadle.train(sft, {"steps": 1, "rollout.max_prompt_tokens": 32, "rollout.skip_long_prompts": True})
    assert {record["row"] for record in runs.records(run.path)} == {0, 1}
    assert "Leaving out 2 of 4 rows" in caplog.text
