"""A constraint in each model's own format."""

import random

import pytest
import templates

from treadle import SamplingParams
from treadle.chat.constraints import Constraint
from treadle.chat.core import end_of_turn
from treadle.chat.matchers import matcher_for

CONSTRAINTS = [Constraint(choices=("a", "ab c", "é")), Constraint(pattern="a|ab c|é")]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "llama3", "gemma", "cohere2", "phi3"])
def test_whatever_is_drawn_the_reply_is_a_choice_and_ends_the_turn(name, tmp_path):
    chat, draws = templates.chat_for(tmp_path, name), random.Random(0)
    prompt = chat.encode("Which?")
    thought = chat.encode_text("Hm.</think>") if chat.opening(prompt) else []
    assert bool(thought) == (name == "qwen3_5_think")
    for constraint in CONSTRAINTS:
        replies = set()
        for _ in range(40):
            matcher, tokens = matcher_for(chat, constraint.sampling(chat, prompt, SamplingParams())), []
            while not tokens or tokens[-1] not in chat.stop_ids:
                token = thought[len(tokens)] if len(tokens) < len(thought) else draws.choice(matcher.allowed().ids())
                matcher.advance(int(token))
                tokens.append(int(token))
            assert tokens[-1] == end_of_turn(chat)
            replies.add(chat.response_format.without_reasoning(chat.turn_text(prompt, tokens)).lstrip("\n"))
        assert replies == {"a", "ab c", "é"}


@pytest.mark.parametrize("name", ["gptoss", "llama3", "cohere2"])
def test_a_choice_has_the_tokens_that_supervised_training_teaches(name, tmp_path):
    chat = templates.chat_for(tmp_path, name)
    ((_, prompt, reply),) = chat.exchanges([{"role": "user", "content": "?"}, {"role": "assistant", "content": "tab"}])
    params = Constraint(choices=("tab",)).sampling(chat, prompt, SamplingParams())
    assert matcher_for(chat, params).take_forced(99) == reply
