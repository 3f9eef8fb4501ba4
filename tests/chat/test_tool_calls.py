import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.chat.call_syntaxes import ToolCall
from treadle.chat.tool_calls import parse_calls, plain_length, write_call
from treadle.chat_api.calls import CallStream

pytestmark = pytest.mark.quick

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
    "phi": f"<|tool_call|>[{JSON}]<|/tool_call|>",
    "mistral": '[TOOL_CALLS]weather[ARGS]{"city": "12", "days": 3}',
    "mistral with an id": '[TOOL_CALLS]weather[CALL_ID]abc123XYZ[ARGS]{"city": "12", "days": 3}',
    "mistral list": f"[TOOL_CALLS] [{JSON}]",
    "glm": "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>12</arg_value><arg_key>days</arg_key>"
    "<arg_value>3</arg_value></tool_call>",
    "gemma": '<|tool_call>call:weather{city:<|"|>12<|"|>,days:3}<tool_call|>',
    "lfm": "<|tool_call_start|>[weather(city='12', days=3)]<|tool_call_end|>",
    "olmo": '<function_calls>weather(city="12", days=3)</function_calls>',
    "gpt-oss as it samples": "<|channel|>commentary to=functions.weather "
    '<|constrain|>json<|message|>{"city":"12","days":3}',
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
    "text",
    [
        '{"name": "Ada", "age": 3}',
        "[1, 2]",
        "[see(this)] note",
        f"<think>{FORMS['hermes']}</think>no",
        "a < b",
        "Set to=functions.sort first.",
    ],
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
        ("<function_calls>weather(days=" + "[" * 5000, "malformed"),
        ('<function_calls>weather("Oslo")</function_calls>', "needs a name"),
        ("<|tool_call>call:weather{city:Oslo}<tool_call|>", "must be a literal"),
        ("[TOOL_CALLS]weather[ARGS]{", "malformed"),
        ("""<|tool_call_start|>[weather(city='print("it's")')]<|tool_call_end|>""", "malformed"),
    ],
)
def test_a_bad_call_is_a_fault_and_never_guessed_at(text, fault):
    parsed = parse_calls(text, TOOLS)
    assert parsed.calls == [] and len(parsed.faults) == 1 and fault in parsed.faults[0]


def test_values_in_pythons_form_may_mix_in_json_and_hold_anything():
    call = """get-sky(from='a\\'b\nc)', to="\\ud83d\\ude00", at=[true, None, {'x': -1.5e3}])"""
    text = f"<function_calls>{call}</function_calls>"
    assert parse_calls(text).calls == [
        ToolCall("get-sky", {"from": "a'b\nc)", "to": "😀", "at": [True, None, {"x": -1500.0}]})
    ]


PIECES = st.lists(st.sampled_from([*FORMS.values(), "<tool_call>", "</tool_call>", "<function=", "{", "[", '"', "x "]))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(PIECES.map("".join), st.integers(0, 400))
def test_any_text_parses_and_any_argument_survives_a_round_trip(text, end):
    assert all(call.name == "weather" for call in parse_calls(text[:end], TOOLS).calls)
    call = ToolCall("weather", {"city": text})
    assert parse_calls(f"Let me see. {write_call(call)}", TOOLS).calls == [call]


def test_a_call_in_reasoning_that_the_template_opened_is_streamed_as_text():
    thought, stream = f"Maybe {FORMS['qwen']}</think>", CallStream(TOOLS, opening="<think>")
    sent = "".join(stream.add(letter)[1] for letter in thought + FORMS["hermes"])
    _, rest, reply = stream.finish("")
    assert (sent + rest, reply.calls) == (f"<think>{thought}", [CALL])
