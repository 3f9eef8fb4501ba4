"""Agents written with the real clients, and a tiny model that has learnt to call their tool."""

import json
import random

import anthropic
import openai
import tiny
import torch

from treadle.chat import Chat

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "twice", "parameters": SCHEMA}}]
OPENING = [{"role": "system", "content": "Use it."}, {"role": "user", "content": "question"}]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def client(url):
    return openai.OpenAI(base_url=url, api_key="unused", max_retries=0)


def ask(url, *messages, **options):
    with client(url) as api:
        return api.chat.completions.create(model="any", messages=messages, **options).choices[0].message.content


def openai_agent(url, task, stream=False, seen=None):
    messages = [OPENING[0], user(task.prompt)]
    with client(url) as api:
        while True:
            request = {"model": api.models.list().data[0].id, "messages": messages, "tools": TOOLS}
            if stream:
                with api.chat.completions.stream(**request) as events:
                    (choice,) = events.get_final_completion().choices
            else:
                (choice,) = api.chat.completions.create(**request).choices
            calls = choice.message.tool_calls or []
            assert choice.finish_reason == ("tool_calls" if calls else "stop")
            seen.append((choice.message.content or "", [json.loads(call.function.arguments) for call in calls]))
            if not calls:
                return 1.0
            messages.append(choice.message)
            for call in calls:
                result = 2 * json.loads(call.function.arguments)["n"]
                messages.append({"role": "tool", "tool_call_id": call.id, "content": f"got {result}"})


async def anthropic_agent(url, task, stream=False, seen=None):
    messages, tools = [user(task.prompt)], [{"name": "twice", "input_schema": SCHEMA}]
    async with anthropic.AsyncAnthropic(base_url=url, api_key="unused", max_retries=0) as api:
        while True:
            request = {"model": "any", "system": OPENING[0]["content"], "messages": messages, "tools": tools}
            counted = await api.messages.count_tokens(**request)
            if stream:
                async with api.messages.stream(**request, max_tokens=1000) as events:
                    reply = await events.get_final_message()
            else:
                reply = await api.messages.create(**request, max_tokens=1000)
            calls = [block for block in reply.content if block.type == "tool_use"]
            assert reply.stop_reason == ("tool_use" if calls else "end_turn")
            assert reply.usage.input_tokens == counted.input_tokens and reply.usage.output_tokens
            text = "".join(block.text for block in reply.content if block.type == "text")
            seen.append((text, [call.input for call in calls]))
            if not calls:
                return 1.0
            results = [
                {"type": "tool_result", "tool_use_id": c.id, "content": f"got {2 * c.input['n']}"} for c in calls
            ]
            messages += [assistant(reply.content), user(results)]


def make_caller(folder):
    """Its argument and its answer stay random, so that its log-probs are not all 0."""
    chat, model, generator = Chat(tiny.make_model(folder)), tiny.oracle(folder), random.Random(0)
    prompt = chat.encode(OPENING, TOOLS)

    def example():
        n = generator.randrange(1, 5)
        call = chat.encode_text(f'Ok <tool_call>{{"name":"twice","arguments":{{"n":{n}}}}}</tool_call><eot>')
        result = chat.encode_reply([{"role": "tool", "content": f"got {2 * n}"}], call)
        answer = chat.encode_text(f"{generator.choice('xyz')}!<eot>")
        return [*prompt, *call, *result, *answer], [*[-100] * len(prompt), *call, *[-100] * len(result), *answer]

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, betas=(0.9, 0.9))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, steps := 250)
    for _ in range(steps):
        tokens, labels = map(torch.tensor, zip(example(), example(), strict=True))
        model(tokens, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(folder)
    return str(folder)
