"""Functions that were written for TRL or verl get the text that those would give them."""

import asyncio
from dataclasses import dataclass
from functools import partial

import pytest
import templates
import tiny
from trl.chat_template_utils import parse_response, qwen3_template

import treadle
from treadle.rewards.reward import RunFacts
from treadle.rollout.environment import PromptEnvironment
from treadle.rollout.episode import EpisodeRunner
from treadle.types import Sample, SamplingParams, Task

CHAT = [{"role": "user", "content": "Rain?"}]
CALL = '<think>\nLook.\n</think>\n\n<tool_call>\n{"name": "sky", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'


@dataclass
class Scripted:
    chat: treadle.Chat
    turns: list[str]

    def __post_init__(self):
        self.exchanges = []

    async def sample(self, prompt, params):
        tokens = self.chat.encode_text(self.turns[len(self.exchanges)])
        self.exchanges.append((list(prompt), tokens))
        return [Sample(tokens=tokens, logprobs=[0.0] * len(tokens), versions=[0] * len(tokens), finish="stop")]


def sky(city: str) -> str:
    """The weather."""
    return f"rain in {city}"


def submit(answer: str) -> treadle.Submission:
    """Ends the episode."""
    return treadle.Submission(answer)


def given(sampler, prompt, tools=(), stop=()):
    """What each kind of function gets for one episode."""
    seen = {}

    def trl(completions, completion_ids):
        seen.update(trl=completions[0], ids=completion_ids[0])
        return [0]

    def verl(solution_str, ground_truth, extra_info):
        seen.update(verl=solution_str, turns=extra_info["num_turns"])
        return 0

    def own(completion):
        seen.update(own=completion)
        return 0

    with treadle.Grader([trl, verl, own]) as grader:
        grader.set_run_facts(RunFacts(tokenizer=sampler.chat.tokenizer))
        environment = partial(treadle.ToolEnvironment, tools=tools) if tools else PromptEnvironment
        runner = EpisodeRunner(environment, sampler, SamplingParams(max_tokens=500, stop=stop), grader=grader)
        (episode,) = asyncio.run(runner.play(Task(prompt, "4"), "g", 0, 0))
    assert episode.error is None
    return seen


@pytest.mark.parametrize("prompt", ["Rain?", CHAT], ids=["text", "messages"])
def test_what_the_template_wrote_is_not_put_before_the_text_nor_a_stop_string_cut_from_it(tmp_path, prompt):
    chat = treadle.Chat(tiny.make_model(tmp_path, template=tiny.TEMPLATE + "<think>\n"))
    text = "Hm.</think><answer>4</answer>"
    seen = given(Scripted(chat, [text]), prompt, stop=("</answer>",))
    assert seen["trl"] == (text if prompt == "Rain?" else [{"role": "assistant", "content": text}])
    assert (seen["verl"], seen["turns"]) == (text, 2)
    assert seen["own"] == "<think>Hm.</think><answer>4"


@pytest.mark.parametrize("tokenizer_parses", [False, True])
def test_an_episode_with_tools_arrives_whole(tmp_path, tokenizer_parses):
    sampler = Scripted(templates.chat_for(tmp_path, "qwen3"), [CALL, "<think>\nSo.\n</think>\n\nYes.<|im_end|>"])
    tokenizer = sampler.chat.tokenizer
    tokenizer.response_template = qwen3_template if tokenizer_parses else None
    seen = given(sampler, CHAT, [sky])

    tokenizer.response_template = qwen3_template  # As TRL does for a run with tools.
    call, reply = (parse_response(tokenizer, ids, prompt) for prompt, ids in sampler.exchanges)
    assert seen["trl"] == [call, {"role": "tool", "name": "sky", "content": "rain in Oslo"}, reply]
    (opening, _), (context, last) = sampler.exchanges
    assert seen["ids"] == context[len(opening) :] + last
    assert (seen["verl"], seen["turns"]) == (tokenizer.decode(seen["ids"], skip_special_tokens=True), 4)


def test_a_submitted_answer_stands_in_for_the_text(tmp_path):
    call = '<tool_call>\n{"name": "submit", "arguments": {"answer": "4"}}\n</tool_call><|im_end|>'
    seen = given(Scripted(templates.chat_for(tmp_path, "qwen3"), [call]), CHAT, [submit])
    assert (seen["verl"], seen["trl"]) == ("4", [{"role": "assistant", "content": "4"}])
