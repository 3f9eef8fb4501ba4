import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.chat.tool_calls import ToolCall, parse_calls, plain_length, write_call
from treadle.chat_api.calls import CallStream

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": PROPERTIES}}}]
JSON = '{"name": "weather", "arguments": {"city": "12", "days": 3}}'
FORMS = {
    "hermes": f"<tool_call>\n{JSON}\n</tool_call>",
    "qwen": "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
    "</function>\n</tool_call>",
    "llama tag": '<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "12", "days": 3}}',
    "llama bare": JSON.replace("arguments", "parameters"),
    "llama function": '<function=weather>{"city": "12", "days": 3}</function>',
    "llama python": '[weather(city="12", days=3)]',
    "granite": f"<|tool_call|>[{JSON}]",
}
CALL = ToolCall("weather", {"city": "12", "days": 3})


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_call_and_no_part_of_it_is_streamed_as_text(form):
    text = FORMS[form]
    parsed = parse_calls(text, TOOLS)
    assert (parsed.text, parsed.calls, parsed.faults) == ("", [CALL], [])
    assert {plain_length(text[:end]) for end in range(len(text))} == {0}


@pytest.mark.parametrize(
    "text",
    [
        f"{FORMS['hermes']}\n{FORMS['qwen']}",
        f"{JSON}; {JSON}",
        '[weather(city="12", days=3), weather(days=3, city="12")]',
    ],
)
def test_several_calls_in_a_turn(text):
    assert parse_calls(text, TOOLS).calls == [CALL, CALL]


@pytest.mark.parametrize(
    "text", ['{"name": "Ada", "age": 3}', "[1, 2]", "[see(this)] note", f"<think>{FORMS['hermes']}</think>no", "a < b"]
)
def test_an_answer_is_not_taken_for_a_call(text):
    parsed = parse_calls(text, TOOLS)
    assert (parsed.text, parsed.calls, parsed.faults) == (text, [], [])


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (FORMS["hermes"][:50], "malformed"),
        (FORMS["qwen"][:70], "malformed"),
        ('<tool_call>{"name": "weather", "arguments": ["Oslo"]}</tool_call>', "must be an object"),
        ('<tool_call>{"name": "weather", "city": "Oslo"}</tool_call>', "belong in"),
        ('<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>', "NaN"),
        ('<tool_call>{"name": "wether", "arguments": {}}</tool_call>', "Did you mean 'weather'"),
        ('[weather(city=open("x"))]', "malformed"),
        ("<tool_call>" + "[" * 5000, "malformed"),
    ],
)
def test_a_bad_call_is_a_fault_and_never_guessed_at(text, fault):
    parsed = parse_calls(text, TOOLS)
    assert parsed.calls == [] and len(parsed.faults) == 1 and fault in parsed.faults[0]


PIECES = st.lists(st.sampled_from([*FORMS.values(), "<tool_call>", "</tool_call>", "<function=", "{", "[", '"', "x "]))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(PIECES.map("".join), st.integers(0, 400))
def test_any_text_parses_and_any_argument_survives_a_round_trip(text, end):
    assert all(call.name == "weather" for call in parse_calls(text[:end], TOOLS).calls)
    call = ToolCall("weather", {"city": text})
    assert parse_calls(f"Let me see. {write_call(call)}", TOOLS).calls == [call]


def test_a_call_in_reasoning_that_the_template_opened_is_streamed_as_text():
    thought, stream = f"Maybe {FORMS['qwen']}</think>", CallStream(TOOLS, opening="<think>")
    sent = "".join(map(stream.add, thought + FORMS["hermes"]))
    rest, reply = stream.finish("")
    assert (sent + rest, reply.calls) == (thought, [CALL])
