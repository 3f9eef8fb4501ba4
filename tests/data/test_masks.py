"""Other trainers' ways of saying which messages train."""

import pytest
import tiny

from treadle import TreadleError, load_tasks
from treadle.chat import Chat, ChatConfig
from treadle.data.demonstrations import Demonstrator


def says(role, content, **keys):
    return {"role": role, "content": content, **keys}


def retry(**marks):
    return [says("user", "q"), says("assistant", "bad", **marks), says("user", "again"), says("assistant", "good")]


@pytest.fixture(scope="module")
def chat(tiny_folder):
    return Chat(tiny_folder)


@pytest.fixture
def trained(write, chat):
    def text(messages, chat=chat, **columns):
        (task,) = load_tasks(write("a.jsonl", [{"messages": messages, **columns}]), supervised=True)
        return "".join(chat.decode(part.tokens[part.mask].tolist()) for part in Demonstrator(chat).trajectories(task))

    return text


@pytest.mark.parametrize("key", ["weight", "loss", "loss_scale", "step_loss_mask", "loss_mask", "train", "training"])
def test_a_marked_reply_is_only_context(trained, caplog, key):
    assert {trained(retry(**{key: off})) for off in (False, 0, 0.0, "false")} == {"good<eot>"}
    assert {trained(retry(**{key: on})) for on in (True, 1, None)} == {"bad<eot>good<eot>"}
    assert not caplog.text


def test_a_column_may_hold_a_mark_for_each_message(trained):
    assert trained(retry(), loss_mask=[0, 0, 0, 1], system="Be brief.") == "good<eot>"
    with pytest.raises(TreadleError, match="each of the 4 messages"):
        trained(retry(), loss_mask=[0, 1])


@pytest.mark.parametrize(
    ("messages", "fault"),
    [
        (retry(loss_scale=2), "has the loss_scale 2"),
        (retry(weight=0.5), "has the weight 0.5"),
        (retry(train_detail=[{"begin_offset": 0, "end_offset": 1, "train": False}]), "only some of its text"),
        ([says("user", "q"), says("assistant", [{"type": "text", "text": "a", "train": False}])], "only some of"),
        ([says("user", "q", train=True), says("assistant", "a")], "a user message has 'train' set"),
        ([*retry(loss=False)[:2], says("assistant", "more")], "one turn differ"),
    ],
)
def test_a_mark_that_cannot_be_followed_is_refused(trained, messages, fault):
    with pytest.raises(TreadleError, match=fault):
        trained(messages)


def test_ms_swifts_calls_belong_to_the_reply_before_them(trained):
    calls = [{"name": name, "arguments": {}} for name in "fg"]
    results = [says("tool", "1"), says("tool", "2"), says("assistant", "done")]
    apart = [says("assistant", "wait"), *(says("tool_call", call) for call in calls)]
    together = says("assistant", "wait", tool_calls=calls)
    assert trained([says("user", "q"), *apart, *results]) == trained([says("user", "q"), together, *results])
    assert trained([says("user", "q"), apart[1] | {"loss": False}, apart[2], *results]) == "done<eot>"


def test_a_key_that_nothing_reads_is_named(trained, caplog):
    trained(retry(learn=False))
    assert "line 1: a message has 'learn'" in caplog.text


def test_a_reply_ends_in_a_stop_token_though_the_template_writes_none(trained, tiny_folder, tmp_path):
    (tmp_path / "bare.jinja").write_text(tiny.TEMPLATE.replace("<eot>", ""))
    bare = Chat(tiny_folder, ChatConfig(template=str(tmp_path / "bare.jinja")))
    assert "".join(trained(retry(), chat=bare).split()) == "bad</s>good</s>"
