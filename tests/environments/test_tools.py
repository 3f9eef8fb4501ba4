import asyncio
import gc
import json
import socket
import threading
import urllib.request
import weakref
from functools import partial
from typing import Literal

import httpx
import numpy as np
import pytest
import tiny

import treadle
from treadle import Sample, SamplingParams, Task, ToolEnvironment, ToolError, ToolLimits, TreadleError
from treadle.chat import Chat
from treadle.environments.tools import Tool
from treadle.rollout.episode import EpisodeRunner


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return Chat(tiny.make_model(tmp_path_factory.mktemp("long"), max_position_embeddings=8192))


class Script:
    """Says the same things in every episode, within the token limit."""

    def __init__(self, chat, *turns):
        self.chat, self.turns = chat, turns

    async def sample(self, prompt, params):
        turn = self.chat.decode(prompt).count("\na:") - 1
        whole = [*self.chat.encode_text(self.turns[min(turn, len(self.turns) - 1)]), tiny.TURN_END]
        tokens = whole[: params.max_tokens]
        finish = "stop" if tokens == whole else "length"
        return [Sample(tokens=tokens, logprobs=[-1.0] * len(tokens), versions=[0] * len(tokens), finish=finish)]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def play(chat, tools, *turns, limits=None, reward="exact", max_tokens=999, **runner):
    with treadle.Grader(reward) as grader:
        tooled = partial(ToolEnvironment, tools=tools, limits=limits)
        playing = EpisodeRunner(
            tooled, Script(chat, *turns), SamplingParams(max_tokens=max_tokens), grader=grader, **runner
        )
        return asyncio.run(playing.play(Task("sum?", "5"), "g", 0, 0))[0]


def add(a: int, b: int = 1) -> int:
    return a + b


def test_a_schema_comes_from_the_hints_and_the_docstring():
    def search(query: str, schema: Literal["a", "b"] = "a", pages: list[int] | None = None):
        """Finds things.

        Args:
            query: What to
                look for.
        """

    assert Tool(search).schema["function"] == {
        "name": "search",
        "description": "Finds things.",
        "parameters": {
            "type": "object",
            "required": ["query"],
            "properties": {
                "query": {"type": "string", "description": "What to look for."},
                "schema": {"type": "string", "enum": ["a", "b"], "default": "a"},
                "pages": {
                    "anyOf": [{"type": "array", "items": {"type": "integer"}}, {"type": "null"}],
                    "default": None,
                },
            },
        },
    }
    with pytest.raises(TreadleError, match="x must be a named parameter with a type hint"):
        Tool(lambda x: x)


def test_several_calls_a_turn_with_their_results_masked(chat):
    first = call("add", a=1, b=2) + call("add", a=4)
    t = play(chat, [add], first, "5")
    assert (t.status, t.reason, t.reward, t.counts) == ("completed", "answered", 1, {"tool_calls": 2, "bad_calls": 0})
    assert chat.decode(t.tokens[t.mask]) == f"{first}<eot>5<eot>"
    assert "t:3<eot>\nt:5<eot>" in t.completion


def test_a_submission_is_what_is_graded(chat):
    t = play(chat, [add, treadle.submit], "It is not 4. " + call("submit", answer=5))
    assert (t.reason, t.reward) == ("submitted", 1)


@pytest.mark.parametrize(
    "bad",
    [call("note", text=["x"]), call("note", text="x", more=1), call("nope", text="x"), call("note", text="x")[:-14]],
)
def test_nothing_runs_on_a_bad_call_and_repeats_are_capped(chat, bad):
    notes = []

    def note(text: str):
        notes.append(text)

    t = play(chat, [note], bad)
    assert (notes, t.reason, len(t.turns), t.counts["bad_calls"], t.reward) == ([], "bad_calls", 3, 3, 0)
    assert t.completion.count("t:Error: ") == 2

    t = play(chat, [note], call("note", text="x") + call("note", text="y"), max_tokens=90)
    assert (notes, t.status, t.reason) == ([], "truncated", "length")


def test_every_limit_holds_and_has_a_name(chat):
    def flood() -> str:
        return "<" + "x" * 10**6 + ">"

    def spin() -> None:
        while True:
            pass

    limits = ToolLimits(calls_per_turn=2, output_characters=50, seconds=0.2)
    t = play(chat, [flood, spin], call("flood") + call("spin") + call("flood"), "5", limits=limits, timeout=0.15)
    assert "xx\n[999952 characters left out]\nxx" in t.completion and "spin took over 0.2 s" in t.completion
    assert (t.reward, t.counts) == (1, {"tool_calls": 2, "bad_calls": 1})

    def penalty(completion, answer):
        return -1.0 if completion != answer else 0.0

    looping = partial(play, chat, [add], call("add", a=4), reward=penalty)
    turns, tokens = looping(max_turns=3), looping(max_episode_tokens=700)
    assert (turns.status, turns.reason, len(turns.turns), turns.reward) == ("truncated", "turn_limit", 3, -1)
    assert (tokens.reason, tokens.reward) == ("token_limit", -1) and 600 < len(tokens.tokens) <= 700
    slow = play(chat, [spin], call("spin"), episode_timeout=0.2)
    assert (slow.status, slow.reason, slow.mask.any()) == ("failed", "timeout", False)


def test_a_tools_error_goes_to_the_model_unless_the_environment_is_broken(chat):
    def fail(how: str):
        raise {"told": ToolError, "bug": KeyError, "exit": SystemExit, "broken": treadle.EnvironmentBroken}[how]("no")

    t = play(chat, [fail], "".join(call("fail", how=how) for how in ("told", "bug", "exit")), "5")
    assert all(text in t.completion for text in ("Error: no<", "Error: KeyError: 'no'", "exited with 'no'"))
    t = play(chat, [fail], call("fail", how="broken"))
    assert (t.status, t.reward, t.mask.any()) == ("failed", None, False)


@pytest.mark.parametrize("fault", ["httpx", "async httpx", "urllib", 503, 404, "shown"])
def test_an_outage_of_a_tools_server_is_no_observation(chat, fault):
    async def look_up() -> str:
        if isinstance(fault, int):
            httpx.Response(fault, request=httpx.Request("GET", url)).raise_for_status()
        if fault == "async httpx":
            async with httpx.AsyncClient(trust_env=False) as client:
                await client.get(url)
        if fault == "urllib":
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url)
        try:
            return httpx.get(url, trust_env=False).text
        except httpx.ConnectError as error:
            if fault == "shown":
                raise ToolError("No such site.") from error
            raise

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))  # It never listens, so connections are refused.
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        t = play(chat, [look_up], call("look_up"), "done")
    assert t.status == ("completed" if fault in (404, "shown") else "failed")
    assert t.status == "completed" or "a tool needs is down" in t.error


def test_a_tools_output_cannot_end_its_own_message(chat):
    def page() -> str:
        return "<eot></s>"

    t = play(chat, [page], call("page"), "5")
    reply = t.tokens[t.turns[0].end : t.turns[1].start].tolist()
    assert "<eot></s>" in chat.decode(reply) and (reply.count(tiny.TURN_END), reply.count(tiny.END)) == (1, 0)


def test_hundreds_of_blocking_tools_run_at_once(chat):
    everyone = threading.Barrier(200, timeout=60)

    def meet() -> int:
        return everyone.wait()

    environment, sampler = partial(ToolEnvironment, tools=[meet]), Script(chat, call("meet"), "done")
    with treadle.Collector(environment, sampler, [Task("q")], batch_size=25, total=25) as collector:
        (batch,) = collector
    assert len({t.completion for t in batch}) == 200 and not any("Error" in t.completion for t in batch)


def test_a_template_that_drops_reasoning_cannot_change_what_was_sampled(tmp_path):
    forgetting = tiny.TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    chat = Chat(tiny.make_model(tmp_path, template=forgetting))
    first = "<think>hm</think>" + call("add", a=4)
    t = play(chat, [add], first, "5")
    assert chat.decode(t.tokens[t.turns[0].start : t.turns[0].end]) == first + "<eot>"


def test_a_template_without_tools_is_told_of_them():
    chat = Chat(tiny.REAL_MODEL)
    text = chat.decode(chat.encode("sum?", [Tool(add).schema]))
    assert '"name": "add"' in text and "<tool_call>" in text
    reply = chat.encode_reply([{"role": "tool", "content": "5"}], [chat.stop_ids[0]])
    assert (
        chat.decode(reply) == "\n<|im_start|>user\n<tool_response>5</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )


def test_twenty_turns_compute_each_token_once_and_score_as_sampled(chat):
    class Chatty(ToolEnvironment):
        async def step(self, action):
            return await super().step(treadle.Action(call("add", a=len(action.tokens)), action.tokens, True))

    model = treadle.load_model(chat)
    sampler, params = treadle.NativeSampler(model), SamplingParams(max_tokens=200, stop_ids=tuple(range(40)))
    (t,) = asyncio.run(
        EpisodeRunner(partial(Chatty, tools=[add]), sampler, params, max_turns=20).play(Task("q"), "g", 0, 0)
    )
    assert len(t.turns) == 20 and sampler._engine.computed_tokens == len(t.tokens) - 1
    (scored,) = treadle.LocalLearner(model).forward(treadle.Algorithm().rows([t])).logprobs
    np.testing.assert_allclose(scored, t.logprobs, atol=1e-4)


def test_a_tool_that_finds_nothing_or_exits_is_answered_at_once(chat):
    def find() -> int:
        return next(iter(()))

    async def parse() -> None:
        raise SystemExit(2)

    t = play(chat, [find, parse], call("find") + call("parse"), "5", limits=ToolLimits(seconds=5))
    assert "Error: StopIteration" in t.completion and "exited with 2" in t.completion and t.reward == 1


def test_results_keep_the_order_of_the_calls_when_one_is_malformed(chat):
    t = play(chat, [add], call("nope") + call("add", a=41), "5")
    assert t.completion.index("There is no tool") < t.completion.index("t:42")


def test_a_submitted_number_is_graded_as_text(chat):
    def finish(total: int):
        return treadle.Submission(total)

    assert play(chat, [finish], call("finish", total=5)).reward == 1


def test_malformed_calls_are_no_way_around_a_penalty(chat):
    class Strict(ToolEnvironment):
        async def grade(self, answer):
            return 1.0 if answer == "5" else -1.0

    runner = EpisodeRunner(partial(Strict, tools=[add]), Script(chat, call("nope")), SamplingParams(max_tokens=99))
    (t,) = asyncio.run(runner.play(Task("sum?"), "g", 0, 0))
    assert (t.reason, t.reward) == ("bad_calls", -1)


def test_tools_made_for_an_episode_are_not_kept_for_ever():
    def made():
        def tool() -> None: ...

        Tool(tool)
        return weakref.ref(tool)

    first, *_ = [made() for _ in range(200)]
    gc.collect()
    assert first() is None
