"""Which requests share a row, and that every trained token keeps the prefix that it was drawn after."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import numpy as np
import pytest
import tiny
from gateway_agents import TOOLS, ask, assistant, client, user

import treadle
from treadle.chat import Chat
from treadle.types import Sample, SamplingParams

FORGETFUL = tiny.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")


class Recorded:
    def __init__(self, sampler):
        self.chat, self._sampler, self.drawn = sampler.chat, sampler, []

    async def sample(self, prompt, params):
        (sample,) = await self._sampler.sample(prompt, params)
        self.drawn.append((list(prompt), sample.tokens, sample.logprobs))
        return [sample]

    def assert_each_turn_is_trained_once(self, parts):
        trained = [
            (t.tokens[: u.start].tolist(), t.tokens[u.start : u.end].tolist(), t.logprobs[u.start : u.end].tolist())
            for t in parts
            for u in t.turns
        ]
        assert sorted(trained) == sorted((p, tokens, np.float32(lp).tolist()) for p, tokens, lp in self.drawn)
        assert sum(t.mask.sum() for t in parts) == sum(len(tokens) for _, tokens, _ in self.drawn)
        assert [(t.part, t.parts, t.reward, t.error) for t in parts] == [
            (at, len(parts), 1, None) for at in range(len(parts))
        ]


class Scripted:
    """Writes each reply a character at a time, which is not how the tokenizer would write `ab`."""

    def __init__(self, folder, *replies):
        self.chat, self._replies = Chat(folder), iter(replies)

    async def sample(self, prompt, params):
        tokens = [*(t for character in next(self._replies) for t in self.chat.encode_text(character)), tiny.TURN_END]
        logprobs = [-1 - at / 8 for at in range(len(tokens))]
        return [Sample(tokens=tokens, logprobs=logprobs, versions=[0] * len(tokens), finish="stop")]


def two_turns(url, task):
    ask(url, user("q"), assistant(ask(url, user("q"))), user("more"))
    return 1


def test_sampled_ids_survive_the_round_trip_through_text(play, tiny_folder):
    """The second follow-up branches off, and still sees the ids that were sampled."""

    def agent(url, task):
        assert ask(url, user("q")) == "ab"
        for follow_up in "12":
            ask(url, user("q"), assistant("ab"), user(follow_up))
        return 1

    sampler = Recorded(Scripted(tiny_folder, "ab", "x", "y"))
    first, branch = parts = play(agent, sampler)
    sampler.assert_each_turn_is_trained_once(parts)
    a, b, merged = sampler.chat.tokenizer.convert_tokens_to_ids(["a", "b", "ab"])
    assert sampler.chat.encode_text("ab") == [merged]
    span = slice(first.turns[0].start, first.turns[0].start + 2)
    assert [prompt[span] for prompt, _, _ in sampler.drawn[1:]] == [[a, b], [a, b]]
    assert (first.tokens[span].tolist(), first.logprobs[span].tolist()) == ([a, b], [-1, -1.125])
    assert len(first.turns) == 2 and not branch.mask[span].any()


def test_a_template_that_drops_reasoning_cannot_change_the_row(play, tmp_path):
    sampler = Recorded(Scripted(tiny.make_model(tmp_path, template=FORGETFUL), "<think>hm</think>x", "y"))
    assert "hm" not in sampler.chat.render([user("q"), assistant("<think>hm</think>x"), user("more")])
    (t,) = play(two_turns, sampler)
    sampler.assert_each_turn_is_trained_once([t])
    assert sampler.chat.decode(t.tokens) == "<s>u:q<eot>\na:<think>hm</think>x<eot>\nu:more<eot>\na:y<eot>"


def restless(url, task):
    main = [user("q"), assistant(ask(url, user("q"))), user("more")]
    ask(url, *main)
    main += [assistant(ask(url, *main)), user("after the retry")]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: ask(url, user(f"sub-agent {name}")), "xyz"))
    main += [assistant(ask(url, *main)), user("go on")]
    compacted = [user("q"), assistant("in short"), *main[-3:]]
    ask(url, *compacted, assistant(ask(url, *compacted)), user("last"))
    return 1


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_retries_sub_agents_and_compaction_start_rows_that_are_scored_as_sampled(play, tmp_path, family):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2} if family == "granitemoe" else {}
    model = treadle.load_model(tiny.make_model(tmp_path, family, **experts), device="cpu")
    with contextlib.closing(treadle.NativeSampler(model)) as engine:
        parts, again, other = (
            play(restless, sampler := Recorded(engine)),
            *(play(restless, engine, seed=s) for s in (0, 1)),
        )
    sampler.assert_each_turn_is_trained_once(parts)
    assert [len(t.turns) for t in parts] == [2, 2, 1, 1, 1, 2]
    first, retry = (tokens for _, tokens, _ in sampler.drawn[1:3])
    assert first != retry
    ours, rerun, reseeded = (sorted(t.tokens.tolist() for t in each) for each in (parts, again, other))
    assert ours == rerun != reseeded
    rows = [treadle.Row(tokens=t.tokens, mask=t.mask, routes=t.routes) for t in parts]
    for t, scored in zip(parts, treadle.LocalLearner(model).forward(rows, adapter=None).logprobs, strict=True):
        np.testing.assert_allclose(scored[t.mask], t.logprobs[t.mask], atol=1e-4, rtol=0)
        assert not experts or len(t.routes) == len(t.tokens) - 1


def test_each_of_several_choices_can_be_continued(play, engine):
    def agent(url, task):
        with client(url) as api:
            for choice in api.chat.completions.create(model="any", messages=[user("q")], n=2).choices:
                ask(url, user("q"), choice.message, user("more"))
        return 1

    parts = play(agent, sampler := Recorded(engine))
    sampler.assert_each_turn_is_trained_once(parts)
    assert [len(t.turns) for t in parts] == [2, 2]


@pytest.mark.parametrize(("arguments", "rows"), [('{ "s": "\\u00e9", "n": 2 }', 1), ('{"n": 3, "s": "é"}', 2)])
def test_calls_that_are_written_back_differently_continue_the_row_unless_changed(play, tiny_folder, arguments, rows):
    def agent(url, task):
        assert ask(url, user("q"), tools=TOOLS) is None
        call = {"id": "mine", "type": "function", "function": {"name": "twice", "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": "mine", "content": "4"}
        broken = ask(url, user("q"), {"role": "assistant", "content": "", "tool_calls": [call]}, result, tools=TOOLS)
        return broken == "<tool_call>{oops"

    call = json.dumps({"name": "twice", "arguments": {"n": 2.0, "s": "é"}}, ensure_ascii=False)
    parts = play(agent, Scripted(tiny_folder, f"<tool_call>{call}</tool_call>", "<tool_call>{oops"))
    assert [(t.reward, t.counts) for t in parts] == [(1, {"tool_calls": 1, "bad_calls": 1})] * rows


def test_a_stop_sequence_is_hidden_and_named_and_the_row_goes_on(play, tiny_folder):
    def agent(url, task):
        with anthropic.Anthropic(base_url=url, api_key="unused") as api:
            reply = api.messages.create(model="any", max_tokens=9, messages=[user("q")], stop_sequences=["END"])
        assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("x", "stop_sequence", "END")
        return ask(url, user("q"), assistant("x"), user("more")) == "y"

    (t,) = play(agent, Scripted(tiny_folder, "xEND", "y;"), params=SamplingParams(stop=(";",)))
    assert (t.reward, len(t.turns)) == (1, 2)
