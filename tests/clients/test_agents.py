import asyncio
import json
import os

import pytest
from scripted import Scripted

import treadle
from treadle.chat.matchers import matcher_for
from treadle.rollout.episode import EpisodeRunner


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


SUM = "expr 1200 + 34"
SCRIPTS = {
    "openai_agents": [call("add", a=1200, b=34), "about 1234"],
    "smolagents": [call("add", a=1200, b=34), call("final_answer", answer="about 1234")],
    "mini_swe_agent": [
        call("bash", command=SUM),
        call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && echo about 1234"),
    ],
    "codex": [call("exec", input="text(1200 + 34)"), "about 1234"],
    "claude_code": [call("Bash", command=SUM), "about 1234"],
}


class Obedient(Scripted):
    async def sample(self, prompt, params):
        (sample,) = await super().sample(prompt, params)
        if matcher := matcher_for(self.chat, params):
            for token in sample.tokens:
                assert token in matcher.allowed()
                matcher.advance(token)
        return [sample]


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_agent_on_its_defaults_finishes_an_episode_whose_tokens_are_exact(
    clients, roomy_chat, name, request, monkeypatch
):
    monkeypatch.setenv("PATH", f"{clients / 'npm/node_modules/.bin'}{os.pathsep}{os.environ['PATH']}")
    command = [str(clients / "agents/bin/python"), str(request.config.rootpath / "examples/outside_agent.py"), name]
    sampler = Obedient(roomy_chat, SCRIPTS[name])
    with treadle.Grader("exact") as grader, treadle.Agent(command, grader=grader) as agent:
        runner = EpisodeRunner(agent, sampler, treadle.SamplingParams(max_tokens=500), timeout=200)
        parts = asyncio.run(runner.play(treadle.Task("What is 1200 + 34?", "about 1234"), "g", 0, 0))
    assert {(t.error, t.status, t.reward) for t in parts} == {(None, "completed", 1)}
    turns = [t.tokens[: turn.end].tolist() for t in parts for turn in t.turns]
    assert turns == sampler.exchanges and len(turns) == 2
    assert "1234" in roomy_chat.decode(parts[-1].tokens[: parts[-1].turns[-1].start].tolist()), "The tool did not run."
    assert len(parts) == (2 if name == "smolagents" else 1)  # It writes its calls into the history in words of its own.
