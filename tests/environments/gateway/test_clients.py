"""OpenAI's and Anthropic's own clients, against the gateway and the server."""

import base64
import contextlib
import logging

import anthropic
import gateway_agents as agents
import httpx
import numpy as np
import openai
import pytest
import servers
import tiny_vision
import towers
from gateway_agents import ask, user

import treadle
from treadle.types import SamplingParams


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return agents.make_caller(tmp_path_factory.mktemp("caller"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("agent", [agents.openai_agent, agents.anthropic_agent])
def test_a_tool_episode_is_one_row_that_the_learner_scores_as_the_sampler_did(play, caller, agent, stream):
    model, seen = treadle.load_model(caller, device="cpu"), []
    params = SamplingParams(max_tokens=100, temperature=0.8)
    with contextlib.closing(treadle.NativeSampler(model)) as sampler:
        (t,) = play(agent, sampler, params=params, options={"stream": stream, "seen": seen})
    assert (t.status, t.reward, t.error, t.counts) == ("completed", 1.0, None, {"tool_calls": 1, "bad_calls": 0})
    (said, [arguments]), (answer, _) = seen
    call, last = t.turns
    assert said == "Ok" and f'{{"n":{arguments["n"]}}}' in sampler.chat.decode(t.tokens[call.start : call.end])
    assert f"got {2 * arguments['n']}" in sampler.chat.decode(t.tokens[call.end : last.start])
    assert answer == sampler.chat.answer_text(t.tokens[last.start :].tolist())
    assert t.tokens[: call.start].tolist() == sampler.chat.encode(agents.OPENING, agents.TOOLS)
    assert np.flatnonzero(t.mask).tolist() == [*range(call.start, call.end), *range(last.start, last.end)]

    row = treadle.Row(tokens=t.tokens, mask=t.mask, temperature=t.temperature)
    (scored,) = treadle.LocalLearner(model).forward([row], adapter=None).logprobs
    assert t.logprobs.min() < -0.3
    np.testing.assert_allclose(scored[t.mask], t.logprobs[t.mask], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3"])
def test_an_agent_shows_images_in_either_protocol(play, kind, tmp_path):
    first, second, other = (tiny_vision.picture(seed) for seed in range(3))

    def agent(url, task):
        said = ask(url, *tiny_vision.asking(first))
        ask(url, *tiny_vision.asking(first), agents.assistant(said), *tiny_vision.asking(second))
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(other).decode()}
        with anthropic.Anthropic(base_url=url, api_key="unused") as api:
            shown = user([{"type": "image", "source": source}, {"type": "text", "text": "What?"}])
            api.messages.create(model="any", max_tokens=4, messages=[shown, agents.assistant(said), user("And?")])
        return 1.0

    model = treadle.load_model(towers.make(tmp_path, kind), device="cpu")
    with contextlib.closing(treadle.NativeSampler(model)) as sampler:
        parts = play(agent, sampler)
    assert [(t.error, t.images, len(t.turns)) for t in parts] == [(None, (first, second), 2), (None, (other,), 1)]
    assert parts[0].prompt == [user("<image>What?")]
    rows = [treadle.Row(tokens=t.tokens, mask=t.mask, images=t.images) for t in parts]
    for t, scored in zip(parts, treadle.LocalLearner(model).forward(rows).logprobs, strict=True):
        np.testing.assert_allclose(scored[t.mask], t.logprobs[t.mask], atol=1e-4)


def test_the_server_makes_tool_calls_too(caller, tmp_path):
    with servers.in_thread(caller, tmp_path) as server, agents.client(f"{server.url}/v1") as api:
        request = {"model": server.model, "messages": agents.OPENING, "tools": agents.TOOLS, "temperature": 0}
        (whole,) = api.chat.completions.create(**request).choices
        (call,) = whole.message.tool_calls
        assert (whole.finish_reason, whole.message.content, call.function.name) == ("tool_calls", "Ok", "twice")

        chunks = [chunk.choices[0] for chunk in api.chat.completions.create(**request, stream=True)]
        assert [each.delta.content for each in chunks] == ["O", "k", ""]
        assert (chunks[-1].finish_reason, chunks[-1].delta.tool_calls[0].function.arguments) == (
            "tool_calls",
            call.function.arguments,
        )

        (unread,) = api.chat.completions.create(**request, tool_choice="none").choices
        assert unread.message.tool_calls is None and "<tool_call>" in unread.message.content
        history = [*agents.OPENING, whole.message, {"role": "tool", "tool_call_id": call.id, "content": "got 2"}]
        assert api.chat.completions.create(**request | {"messages": history}, max_tokens=1).usage.completion_tokens == 1


def test_the_runs_sampling_overrides_the_agents_with_one_warning(play, caplog):
    def agent(url, task, **options):
        ask(url, user("a"), **options)
        ask(url, user("b"), **options)
        ask(url, user("c"), max_tokens=2)
        return 1

    plain = play(agent)
    assert not caplog.records
    with caplog.at_level(logging.WARNING):
        changed = play(agent, options={"temperature": 0, "top_p": 0.1, "max_tokens": 999, "metadata": {"a": "b"}})
    assert [t.tokens.tolist() for t in changed] == [t.tokens.tolist() for t in plain]
    assert [t.mask.sum() for t in changed] == [6, 6, 2]
    (record,) = caplog.records
    assert "temperature, top_p" in record.message


def test_refusals_reach_each_client_by_name_and_cost_nothing(play):
    def agent(url, task):
        broken = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
        for named, messages, options in [
            ("tool_choice", [user("a")], {"tool_choice": "required"}),
            ("response_format", [user("a")], {"response_format": {"type": "yaml"}}),
            ("function with a name", [user("a")], {"tools": [{"type": "web_search"}]}),
            ("1 or more", [user("a")], {"max_tokens": 0}),
            ("arguments of f", [broken], {}),
        ]:
            with pytest.raises(openai.BadRequestError, match=named):
                ask(url, *messages, **options)
        with anthropic.Anthropic(base_url=url, api_key="unused") as api:
            for named, messages in [("image", [user([{"type": "image"}])]), ("began", [agents.assistant("a")])]:
                with pytest.raises(anthropic.BadRequestError, match=named) as refusal:
                    api.messages.create(model="any", max_tokens=1, messages=messages)
                assert refusal.value.body["error"]["type"] == "invalid_request_error"
            assert api.models.list().data[0].display_name
        assert "not JSON" in httpx.post(f"{url}/v1/chat/completions", content=b"{").text
        assert "chat/completions" in httpx.post(f"{url}/embeddings").json()["detail"]
        ask(url, user("a"))
        return 1

    (t,) = play(agent, max_turns=1)
    assert (t.error, t.reward) == (None, 1)
