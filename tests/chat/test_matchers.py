"""Matchers, and the sets of tokens that they report."""

import pytest
import tiny

from treadle import SamplingParams, TreadleError
from treadle.chat.grammars import json_grammar
from treadle.chat.matchers import matcher_for
from treadle.types import Allowed, TokenSet

END = tiny.TURN_END


@pytest.fixture(scope="module")
def chat(tiny_model):
    return tiny_model.chat


def test_a_choice_may_be_a_prefix_of_another(chat):
    matcher = matcher_for(chat, SamplingParams(choices=((5, 6), (5, 6, 7, 8)), stop_ids=(END,)))
    assert matcher.take_forced(9) == [5, 6]
    assert matcher.allowed().ids().tolist() == [END, 7]
    fork = matcher.copy()
    matcher.advance(END)
    fork.advance(7)
    assert (matcher.take_forced(9), fork.take_forced(1), fork.take_forced(9)) == ([], [8], [END])
    assert fork.report(10, 4).entries() == [(10, None), (11, None), (12, TokenSet.of([END, 7])), (13, None)]


def test_a_schema_forces_its_keys_in_the_tokenizers_own_spelling(chat):
    schema = {"type": "object", "properties": {"tab": {"type": "string"}}, "required": ["tab"]}
    grammar = json_grammar(chat, "", schema | {"additionalProperties": False})
    matcher = matcher_for(chat, SamplingParams(grammar=grammar, stop_ids=(END,)))
    assert matcher.take_forced(99) == chat.encode_text('{"tab": "')
    fork = matcher.copy()
    for token in chat.encode_text('xyz"'):
        fork.advance(token)
    assert fork.take_forced(99) == [*chat.encode_text("}"), END]
    assert matcher.take_forced(99) == [] and END not in matcher.allowed() and len(matcher.allowed()) > 100
    report = fork.report(1, 99)
    assert len(report.sets) == 1 and Allowed.from_bytes(report.to_bytes()) == report


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"choices": ((5, END),)}, "stop token"),
        ({"choices": ((tiny.VOCAB,),)}, "outside the vocabulary"),
        ({"choices": ((5,),), "stop_ids": ()}, "needs a stop token"),
        ({"grammar": "start: nothing"}, "cannot be enforced"),
        ({"grammar": 'start: "a"', "choices": ((5,),)}, "together"),
    ],
)
def test_a_bad_constraint_is_refused(chat, params, message):
    with pytest.raises(TreadleError, match=message):
        matcher_for(chat, SamplingParams(**params))
