"""Seeded fuzzing: whatever a parser of ours is given, it returns or refuses in words."""

import asyncio
import contextlib
import random

import numpy as np
import pytest
import tiny

import treadle
from treadle import Task, TreadleError
from treadle.chat.tool_calls import parse_calls
from treadle.chat_api.calls import CallStream
from treadle.queue import codec

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": {"type": "integer"}}}}}]
REPLIES = [
    '<think>a</think> b <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>',
    "<tool_call><function=f><parameter=x>1</parameter></function></tool_call>",
    '[TOOL_CALLS]f[ARGS]{"x": [1, {"y": null}]}',
    '<|python_tag|>{"name": "f", "parameters": {"x": 1e9}}',
    "[f(x=1), f(x=-2**3)]",
    "<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>",
    '<|channel|>commentary to=functions.f<|message|>{"x": 1}<|call|>',
]
ANSWERS = [
    r"So \boxed{\frac{1}{2}}.",
    "<answer>1,234.5</answer>",
    "#### -7",
    "**Final answer:** (B) $12 or 50%",
    "x = 3/0",
]
NOISE = [*'{}[]()<>"\\,:=$\n\x00\u2028é😀', "9" * 5000, "[" * 2000, "{" * 2000, "NaN", "\\ud800", "null"]


def mutants(seeds, count):
    chance = random.Random(0)
    for _ in range(count):
        text = chance.choice(seeds)
        for _ in range(chance.randint(1, 4)):
            other, at = chance.choice(seeds), chance.randint(0, len(text))
            piece = chance.choice(["", chance.choice(NOISE), other[chance.randrange(len(other)) :][:20]])
            text = text[:at] + piece + text[at + chance.choice([0, 0, 1, 5, 999]) :]
        yield text


def test_any_reply_parses_and_streams_to_the_same_result():
    called, chance = 0, random.Random(1)
    for text in mutants(REPLIES, 3000):
        calls = parse_calls(text, TOOLS).calls
        assert all(call.name == "f" and isinstance(call.arguments, dict) for call in calls), text
        called += bool(calls)
        stream, cut = CallStream(TOOLS, reasons=True), chance.randint(0, len(text))
        first, (thought, rest, reply) = stream.add(text[:cut]), stream.finish(text[cut:])
        assert reply == CallStream(TOOLS, reasons=True).finish(text)[2], text
        assert (first[0] + thought, first[1] + rest) == (reply.reasoning, reply.text), (text, cut)
    assert called > 100


@pytest.mark.parametrize(
    ("reward", "gold", "count"), [("exact", "-7", 1500), ("f1", "-7", 1500), ("choice", "B", 1500), ("math", "-7", 200)]
)
def test_any_answer_is_scored(reward, gold, count):
    with treadle.Grader(reward) as grader:
        texts = list(mutants(ANSWERS, count))
        grades = asyncio.run(grader.grade_group(texts, Task("?", gold)))
    for text, grade in zip(texts, grades, strict=True):
        assert 0 <= grade.reward <= 1 if grade.error is None else "timed out" in grade.error, (text, grade)
    assert any(grade.reward for grade in grades)


def test_a_damaged_trajectory_is_refused_or_has_arrays_of_one_length():
    chance, whole, refused = random.Random(0), tiny.trajectory("g", 0, reward=1.0), 0
    whole.routes = np.zeros((len(whole.tokens) - 1, 2, 2), np.int16)
    for _ in range(20_000):
        data = bytearray(codec.encode(whole))
        at = chance.randrange(len(data))
        data[at : at + chance.choice([0, 1, 1, 1, 999])] = chance.randbytes(chance.choice([0, 1, 1, 1, 5]))
        refused += 1
        with contextlib.suppress(TreadleError):
            t = codec.decode(bytes(data))
            assert len(t.tokens) == len(t.mask) == len(t.logprobs) == len(t.versions)
            refused -= 1
    assert 0 < refused < 20_000
