"""Episodes of models that each write calls and reasoning in their own way, played from a script."""

import asyncio
from dataclasses import dataclass, field
from functools import partial

import openai
import pytest
import templates

import treadle
from treadle import Sample, SamplingParams, Task
from treadle.rollout.episode import EpisodeRunner

BAR = "\N{FULLWIDTH VERTICAL LINE}"
# The turn that calls, and the turn that answers after a wrong thought.
TURNS = {
    "mistral_medium_3_5": ('[TOOL_CALLS]sky[ARGS]{"city": "Oslo"}</s>', r"[THINK]\boxed{3}[/THINK]4</s>"),
    "gptoss": (
        "<|channel|>analysis<|message|>Look.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.sky <|constrain|>json<|message|>{"city": "Oslo"}<|call|>',
        r"<|channel|>analysis<|message|>\boxed{3}<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>",
    ),
    "gemma4": (
        '<|tool_call>call:sky{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>',
        "<|channel>thought\n\\boxed{3}<channel|>4<turn|>",
    ),
    "olmo3_instruct": ('<function_calls>sky(city="Oslo")</function_calls><|im_end|>', "4</s>"),
    "lfm2_2_5": ("<|tool_call_start|>[sky(city='Oslo')]<|tool_call_end|><|im_end|>", "4<|im_end|>"),
    "glm4_7": (
        "Look.</think><tool_call>sky<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call><|observation|>",
        r"\boxed{3}</think>4<|user|>",
    ),
    "deepseekv3_v5": (
        '<|tool▁calls▁begin|><|tool▁call▁begin|>sky<|tool▁sep|>{"city": "Oslo"}<|tool▁call▁end|><|tool▁calls▁end|>'
        "<|end▁of▁sentence|>".replace("|", BAR),
        f"4<{BAR}end▁of▁sentence{BAR}>",
    ),
}


@dataclass
class Scripted:
    chat: treadle.Chat
    turns: list[str]
    prompts: list[list[int]] = field(default_factory=list)

    async def sample(self, prompt, params, *_, **__):
        tokens = self.chat.encode_text(self.turns[len(self.prompts)])
        self.prompts.append(list(prompt))
        assert [token in self.chat.stop_ids for token in tokens].index(True) == len(tokens) - 1
        return [Sample(tokens=tokens, logprobs=[0.0] * len(tokens), versions=[0] * len(tokens), finish="stop")]


def sky(city: str) -> str:
    """The weather.

    Args:
        city: Where.
    """
    return f"rain in {city}"


SCHEMAS = treadle.ToolEnvironment(Task("?"), [sky]).schemas


def agent(url, task):
    client, messages = openai.OpenAI(base_url=url, api_key="-"), [{"role": "user", "content": task.prompt}]
    while (
        reply := client.chat.completions.create(model="-", messages=messages, tools=SCHEMAS).choices[0].message
    ).tool_calls:
        assert reply.tool_calls[0].function.arguments == '{"city": "Oslo"}'
        messages += [reply, {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": sky("Oslo")}]
    return reply.content


@pytest.mark.parametrize("through", ["tools", "gateway"])
@pytest.mark.parametrize("name", TURNS)
def test_the_tool_runs_its_result_is_shown_and_only_the_answer_is_graded(name, through, tmp_path):
    sampler = Scripted(templates.chat_for(tmp_path, name), TURNS[name])
    chat, task = sampler.chat, Task("Rain?", "4")
    with treadle.Grader("math") as grader, treadle.Agent(agent, grader=grader) as driver:
        tools = partial(treadle.ToolEnvironment, tools=[sky])
        runner = EpisodeRunner(
            tools if through == "tools" else driver, sampler, SamplingParams(max_tokens=500), grader=grader
        )
        (episode,) = asyncio.run(runner.play(task, "g", 0, 0))
    assert (episode.reward, episode.counts["tool_calls"], episode.error) == (1, 1, None)

    arguments = '{"city": "Oslo"}' if name.startswith("deepseek") else {"city": "Oslo"}
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "sky", "arguments": arguments}}
    history = [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "sky", "tool_call_id": "abcdefghi", "content": "rain in Oslo"},
    ]
    rendered = chat.tokenizer.apply_chat_template(history, SCHEMAS, tokenize=False, add_generation_prompt=True)
    turn = chat.encode_text(TURNS[name][0])
    following = rendered[rendered.rindex("Oslo", 0, rendered.index("rain in")) :].partition(chat.decode(turn[-1:]))[2]
    assert sampler.prompts[1] == sampler.prompts[0] + turn + chat.encode_text(following)


@pytest.mark.parametrize(("keep_stop", "seen"), [(False, "<answer>4"), (True, "<answer>4</answer>")])
def test_a_reward_sees_the_stop_string_if_it_is_kept(tmp_path, keep_stop, seen):
    sampler = Scripted(templates.chat_for(tmp_path, "qwen2"), ["<answer>4</answer>.<|im_end|>"])
    with treadle.Grader(lambda completion, answer: completion == seen) as grader:
        params = SamplingParams(max_tokens=50, stop=("</answer>",))
        runner = EpisodeRunner(partial(treadle.SingleTurn, grader=grader), sampler, params, keep_stop=keep_stop)
        assert asyncio.run(runner.play(Task("?"), "g", 0, 0))[0].reward == 1
