"""Every template that `trl` ships, against what transformers renders with it. None names its stop tokens."""

import json
from itertools import pairwise

import pytest
import templates

from treadle import Task, TreadleError
from treadle.chat.call_syntaxes import ToolCall
from treadle.chat.tool_calls import parse_calls
from treadle.chat_api.calls import CallStream
from treadle.data.demonstrations import Demonstrator

PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "description": "How long."},
    "tags": {"type": "array", "items": {"type": "string"}, "description": "Kinds."},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Looks up.",
            "parameters": {"type": "object", "properties": PROPERTIES, "required": ["city"]},
        },
    }
    for name in ("sky", "tide_table")
]
CALLS = [
    ToolCall("sky", {"city": "Oslo, Norge", "days": 3}),
    ToolCall("tide_table", {"city": "75001", "tags": ["high", "low"]}),
    ToolCall("sky", {"city": "Tromsø"}),
]
ASK = {"role": "user", "content": "Will it rain?"}
ANSWER = {"role": "assistant", "content": "It stays dry."}


def calling(*places):
    """As OpenAI's clients log it."""
    calls = [
        {
            "id": f"call_Xy7{at}abcdefghijklmnopqrs",
            "type": "function",
            "function": {"name": CALLS[at].name, "arguments": json.dumps(CALLS[at].arguments, ensure_ascii=False)},
        }
        for at in places
    ]
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": f"result{at}"} for at, c in zip(places, calls, strict=True)
    ]
    return [{"role": "assistant", "content": None, "refusal": None, "tool_calls": calls}, *results]


LOG = [ASK, *calling(0, 1), *calling(2), ANSWER | {"tool_calls": None}]


@pytest.fixture(scope="module", params=templates.SHIPPED)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def chat(name, tmp_path_factory):
    return templates.chat_for(tmp_path_factory.mktemp("chat"), name)


def oracle(chat, messages, **options):
    def run(each):
        return chat.tokenizer.apply_chat_template(each, tokenize=False, add_generation_prompt=True, **options)

    text = ""
    if "is string" in chat.tokenizer.chat_template or "'image'" not in chat.tokenizer.chat_template:
        text = run(messages)
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    return text if messages[-1]["content"] in text else run(parts)


def test_text_and_text_parts_give_the_templates_own_prompt(chat):
    parts = [{"type": "text", "text": "Will it "}, {"type": "text", "text": "rain?"}]
    expected = chat.encode_text(oracle(chat, [ASK]))
    assert ASK["content"] in chat.decode(expected)
    assert chat.encode(ASK["content"]) == chat.encode([ASK | {"content": parts}]) == expected


def test_a_prompt_that_holds_the_markup_is_sent_once(chat):
    prompt = chat.encode([ASK])
    assert chat.encode(chat.decode(prompt)) == prompt


def test_a_system_message_is_shown_or_refused(chat, name):
    for role in ("system", "developer"):
        messages = [{"role": role, "content": "Be brief."}, ASK]
        if name.removesuffix("_training") in ("gemma", "mistral_v3"):
            with pytest.raises(TreadleError, match=r"(?i)system|roles must alternate"):
                chat.encode(messages)
        else:
            assert "Be brief." in chat.decode(chat.encode(messages))


def test_a_reply_trains_with_its_end_and_the_next_turn_follows_as_the_template_has_it(chat):
    ((_, prompt, reply),) = chat.exchanges([ASK, ANSWER])
    assert prompt == chat.encode([ASK]) and reply[-1] in chat.stop_ids
    assert chat.response_format.without_reasoning(chat.turn_text(prompt, reply)).strip() == ANSWER["content"]
    again = {"role": "user", "content": "And then?"}
    following = chat.decode(chat.encode_reply([again], reply, [ASK]))
    gap = oracle(chat, [ASK, ANSWER, again]).partition(ANSWER["content"])[2].removesuffix(following)
    assert again["content"] in following
    assert not templates.CONTROL.sub("", gap).strip() and len(templates.CONTROL.findall(gap)) <= 2, gap


def test_calls_over_several_turns_are_read_back_and_their_results_are_shown(chat):
    format, found, exchanges = chat.response_format, [], list(chat.exchanges(LOG, TOOLS))
    assert all(tool["function"]["name"] in chat.decode(exchanges[0][1]) for tool in TOOLS)
    for (seen, prompt, reply), (more, later, _) in pairwise(exchanges):
        parsed = parse_calls(chat.turn_text(prompt, reply), TOOLS, format)
        assert parsed.calls and not parsed.faults and reply[-1] in chat.stop_ids
        found += parsed.calls
        results = more[len(seen) : -1]
        following = chat.decode(chat.encode_reply(results, reply, seen[:-1], TOOLS))
        assert all(result["content"] in following for result in results) and chat.decode(later).endswith(following)

        stream = CallStream(TOOLS, opening=chat.opening(prompt), format=format)
        sent = "".join(stream.add(letter)[1] for letter in chat.answer_text(reply))
        _, rest, whole = stream.finish("")
        assert whole.calls == parsed.calls and "city" not in sent + rest
    assert found == CALLS


def test_a_tool_needs_no_description_or_parameters(chat):
    assert "tide_table" in chat.render([ASK], [{"type": "function", "function": {"name": "tide_table"}}])


WITHOUT_REASONING = (
    "cohere", "deepseekv3_v3", "deepseekv3_v4", "gemma3", "gemma_", "idefics", "lfm2_t", "lfm2_v2", "llama", "llava",
    "mistral_t", "mistral_v", "olmo3_instruct", "phi", "qwen2", "qwen3_coder", "qwen3_vl", "smol",
)  # fmt: skip


@pytest.mark.parametrize("inline", [False, True], ids=["as a field", "in think tags"])
def test_reasoning_trains_and_is_kept_from_the_grader(name, inline, tmp_path):
    chat = templates.chat_for(tmp_path, name, enable_thinking=True, thinking=True)
    thought = "Clouds are few."
    reply = ANSWER | (
        {"content": f"<think>\n{thought}\n</think>\n\nIt stays dry."} if inline else {"reasoning": thought}
    )
    lacks = (
        name.startswith(WITHOUT_REASONING)
        or name in ("gemma", "lfm2", "mistral")
        or name in ("qwen3_instruct_2507", "qwen3_instruct_2507_training")
    )
    if lacks and not inline:
        with pytest.raises(TreadleError, match="no place for reasoning"):
            Demonstrator(chat).trajectories(Task([ASK, reply]))
        return
    (row,) = Demonstrator(chat).trajectories(Task([ASK, reply]))
    prompt, trained = row.tokens[~row.mask].tolist(), row.tokens[row.mask].tolist()
    text = chat.turn_text(prompt, trained)
    assert prompt == chat.encode([ASK]) and trained[-1] in chat.stop_ids and text.count(thought) == 1
    assert chat.response_format.without_reasoning(text).strip() == "It stays dry."
    assert thought in text[: chat.response_format.after_reasoning(text)]
