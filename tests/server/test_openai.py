"""OpenAI's routes, through OpenAI's own client."""

import re
from concurrent.futures import Future

import httpx
import openai
import pytest
import servers
import tiny

from treadle.chat import Chat
from treadle.chat_api.text import Detokenizer, TextStream
from treadle.engine.native import NativeSampler
from treadle.errors import TreadleError

# The client marks the text completions endpoint so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MESSAGES = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def server(tiny_folder, tmp_path_factory):
    with servers.in_thread(tiny_folder, tmp_path_factory.mktemp("openai")) as served:
        yield served


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="me", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def post(server):
    with httpx.Client(base_url=server.url, headers={"X-API-Key": "me"}, timeout=60) as http:
        yield lambda path, **body: http.post(path, json=body).raise_for_status().json()


@pytest.mark.parametrize("stop", [[], ["e", "T", "%1"]])
def test_streamed_chat_equals_unstreamed_and_the_sampler_api(client, server, post, stop):
    options = {"messages": MESSAGES, "max_tokens": 100, "seed": 3, "stop": stop}
    sequences = post(f"/samplers/{server.model}/sample", **options, num_samples=4)["sequences"]
    assert any(re.search(r"[^\x00-\x7f\ufffd]", each["text"]) for each in sequences), "no character spans tokens"
    options |= {"model": server.model, "n": 4, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**options)
    assert [(c.message.content, c.finish_reason) for c in whole.choices] == [
        (each["text"], each["stop_reason"]) for each in sequences
    ]
    assert whole.usage.completion_tokens == sum(len(each["tokens"]) for each in sequences)

    *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.delta.content for each in own) == choice.message.content
        assert [each.delta.role for each in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        streamed = [entry.logprob for each in own for entry in each.logprobs.content]
        assert streamed == pytest.approx([entry.logprob for entry in choice.logprobs.content], abs=1e-4)


def test_streamed_text_equals_unstreamed(client, server):
    options = {"model": server.model, "prompt": "once", "max_tokens": 60, "seed": 0}
    text = client.completions.create(**options).choices[0].text
    stop = re.findall("[!-~]{2}", text)[-1]
    assert client.completions.create(**options, stop=stop).choices[0].text == text.partition(stop)[0]
    chunks = list(client.completions.create(**options, stop=stop, stream=True))
    assert len(chunks) > 2 and "".join(chunk.choices[0].text for chunk in chunks) == text.partition(stop)[0]


def test_text_waits_only_for_half_characters_and_possible_stops(tiny_folder):
    chat = Chat(tiny_folder)
    stream = TextStream(Detokenizer(chat), ["END"])
    pieces = [stream.add(token) for token in chat.encode_text("é😀ENxEND!")]
    assert [*pieces, stream.finish()] == ["", "é", "", "", "", "😀", "", "", "ENx", "", "", "", "", ""]
    stream = TextStream(Detokenizer(chat), ["END"])
    assert [*map(stream.add, chat.encode_text("ENé")[:-1]), stream.finish()] == ["", "", "", "EN\ufffd"]


def test_chat_logprobs_equal_transformers(client, server, tiny_oracle):
    chat = server.service.chat
    reply = client.chat.completions.create(
        model=server.model, messages=MESSAGES, max_completion_tokens=5, temperature=0, logprobs=True, top_logprobs=3
    )
    tokens, entries = chat.encode(MESSAGES), reply.choices[0].logprobs.content
    assert (reply.usage.prompt_tokens, len(entries)) == (len(tokens), 5)
    for entry in entries:
        best = tiny.oracle_distribution(tiny_oracle, tokens)[-1].topk(3)
        assert [each.logprob for each in entry.top_logprobs] == pytest.approx(best.values.tolist(), abs=1e-4)
        assert [each.token for each in entry.top_logprobs] == [chat.decode([token]) for token in best.indices.tolist()]
        assert entry.logprob == pytest.approx(best.values[0].item(), abs=1e-4)
        tokens.append(best.indices[0].item())


def test_echo_scores_the_prompt(client, server, tiny_oracle):
    tokens = [tiny.START, *server.service.chat.encode_text("héllo")]
    expected = tiny.oracle_logprobs(tiny_oracle, tokens)[1:].tolist()
    options = {"model": server.model, "echo": True, "logprobs": 1, "seed": 0}
    (choice,) = client.completions.create(**options, prompt=[tokens], max_tokens=0).choices
    assert choice.text == "<s>héllo" and choice.logprobs.token_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
    (choice,) = client.completions.create(**options, prompt="héllo", max_tokens=1).choices
    assert choice.text == "héllo" + choice.logprobs.tokens[-1]
    assert choice.logprobs.token_logprobs[:-1] == pytest.approx(expected, abs=1e-4)
    assert choice.logprobs.text_offset == [0, 1, 1, 2, 3, 4, 5]


def test_adapters_are_listed_and_sampled_as_models(client, server, post):
    adapter = "/adapters/" + post(f"/sessions/{post('/sessions')['id']}/adapters")["id"]
    row = post(f"/samplers/{server.model}/sample", prompt="a", max_tokens=4, seed=0)["sequences"][0]["row"]
    post(f"{adapter}/forward_backward", rows=[row], advantages=[1])
    post(f"{adapter}/optim_step", lr=0.05)
    models = [server.model, post(f"{adapter}/save", name="a")["adapter_uri"], post(f"{adapter}/publish")["adapter_uri"]]
    base, saved, published = (
        client.completions.create(model=model, prompt="a", seed=0, logprobs=0).choices[0].logprobs.token_logprobs
        for model in models
    )
    assert saved == pytest.approx(published, abs=1e-4) != base
    assert [model.id for model in client.models.list()] == models
    with pytest.raises(openai.NotFoundError, match="gpt-4"):
        client.completions.create(model="gpt-4", prompt="a")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logit_bias": {"3": 1}}, "logit_bias"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"extra_body": {"min_p": 0.1}}, "min_p"),
        ({"top_logprobs": 2}, "top_logprobs needs"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text parts"),
        ({"max_tokens": 1000}, "limits.tokens"),
        ({"n": 129}, "limits.samples"),
    ],
)
def test_what_is_unsupported_fails_at_once_by_name(client, server, options, named, stream):
    with pytest.raises(openai.BadRequestError, match=named):
        client.chat.completions.create(**{"model": server.model, "messages": MESSAGES, "stream": stream} | options)


@pytest.mark.parametrize(
    ("options", "named"),
    [({"prompt": ["a", "b"]}, "one prompt"), ({"best_of": 2}, "best_of"), ({"echo": True, "stream": True}, "echo")],
)
def test_unsupported_text_options_fail_by_name(client, server, options, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.completions.create(**{"model": server.model, "prompt": "a"} | options)


def test_neutral_options_and_other_spellings_change_nothing(client, server):
    plain = client.chat.completions.create(model=server.model, seed=0, messages=[{"role": "system", "content": "ab"}])
    parts = [{"type": "text", "text": letter} for letter in "ab"]
    neutral = {"presence_penalty": 0, "stop": None, "tools": [], "response_format": {"type": "text"}, "user": "x"}
    spelled = client.chat.completions.create(
        model=server.model, seed=0, messages=[{"role": "developer", "content": parts}], **neutral
    )
    assert spelled.choices == plain.choices
    assert plain.choices[0].finish_reason == "stop" or plain.usage.total_tokens == 512


def test_a_failure_in_the_middle_of_a_stream_reaches_the_client(client, server, monkeypatch):
    pending = Future()

    def enqueue(self, request):
        request.on_token(0, 70, -1.0, [])
        return pending

    monkeypatch.setattr(NativeSampler, "_enqueue", enqueue)
    stream = client.completions.create(model=server.model, prompt="a", stream=True)
    assert next(stream).choices[0].text == server.service.chat.decode([70])
    pending.set_exception(TreadleError("The weights were deleted."))
    with pytest.raises(openai.APIError, match="weights were deleted"):
        next(stream)


def test_a_schema_is_honoured(client, server):
    schema = {"type": "json_schema", "json_schema": {"name": "verdict", "schema": {"enum": ["yes", "no"]}}}
    reply = client.chat.completions.create(model=server.model, messages=MESSAGES, n=4, response_format=schema)
    assert {choice.message.content for choice in reply.choices} <= {'"yes"', '"no"'}
