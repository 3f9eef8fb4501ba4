import pytest
import tiny

from treadle import TreadleError
from treadle.chat import Chat, ChatConfig


def test_there_is_exactly_one_start_token(tiny_folder):
    templated, raw = Chat(tiny_folder), Chat(tiny_folder, ChatConfig(template="none"))
    for tokens in (templated.encode("hi"), raw.encode("hi"), raw.encode("<s>hi")):
        assert tokens[0] == tiny.START
        assert tokens.count(tiny.START) == 1
    assert templated.decode(templated.encode("hi")) == "<s>u:hi<eot>\na:"


def test_a_model_without_a_template_takes_text_as_it_is(tmp_path):
    chat = Chat(tiny.make_model(tmp_path, template=None))
    assert chat.decode(chat.encode("2 + 2 =")) == "<s>2 + 2 ="
    with pytest.raises(TreadleError, match="need a chat template"):
        chat.encode([{"role": "user", "content": "hi"}])


def test_a_template_file_and_its_options_are_used(tiny_folder, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}{{ mark }}")
    chat = Chat(tiny_folder, ChatConfig(template=str(tmp_path / "t.jinja"), options={"mark": "!"}))
    assert chat.decode(chat.encode("hi")) == "hi!"


@pytest.mark.parametrize("model", ["tiny", tiny.REAL_MODEL])
def test_a_reply_continues_the_tokens_as_the_template_would(model, tiny_folder):
    chat = Chat(tiny_folder if model == "tiny" else model)
    history = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]
    whole = chat.encode([*history, {"role": "user", "content": "three"}])
    for turn in (chat.encode_text("two"), [*chat.encode_text("two"), tiny.TURN_END]):  # Both models end a turn on 2.
        assert chat.encode("one") + turn + chat.encode_reply("three", turn) == whole
