"""Plays one episode with another project's agent, on its default settings. It prints the final answer for a reward.

    [environment]
    command = ["python", "outside_agent.py", "codex"]

Only the address of the model is changed, and reports to the makers are switched off. These agents run the model's
commands, so train inside a container with no network.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

URL = os.environ["OPENAI_BASE_URL"]


def openai_agents(prompt):
    from agents import Agent, Runner, function_tool, set_tracing_disabled

    @function_tool
    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        return a + b

    set_tracing_disabled(True)
    return Runner.run_sync(Agent(name="Assistant", tools=[add]), prompt).final_output


def smolagents(prompt):
    from smolagents import OpenAIServerModel, ToolCallingAgent, tool

    @tool
    def add(a: int, b: int) -> int:
        """Adds two numbers.

        Args:
            a: One.
            b: The other.
        """
        return a + b

    return ToolCallingAgent([add], OpenAIServerModel("policy")).run(prompt)


def mini_swe_agent(prompt):
    quiet = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "MSWEA_COST_TRACKING": "ignore_errors", "MSWEA_CONFIGURED": "1"}
    flags = ["--model", "openai/policy", "--yolo", "--exit-immediately", "--output", "episode.json"]
    run([sys.executable, "-m", "minisweagent", *flags, f"--task={prompt}"], **quiet)
    return json.loads(Path("episode.json").read_text())["info"]["submission"]


def codex(prompt):
    provider = f'model_providers.treadle={{name="Treadle",base_url={json.dumps(URL)},wire_api="responses"}}'
    settings = ['model_provider="treadle"', provider, "analytics.enabled=false", "check_for_update_on_startup=false"]
    return run(["codex", "exec", "--skip-git-repo-check", *(f"--config={each}" for each in settings), "-"], prompt)


def claude_code(prompt):
    return run(["claude", "--print"], prompt, CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1")


def run(command, text="", **variables):
    done = subprocess.run(command, input=text, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
    return sys.exit(f"{command[0]} failed: {done.stdout}") if done.returncode else done.stdout


if __name__ == "__main__":
    agent = {each.__name__: each for each in (openai_agents, smolagents, mini_swe_agent, codex, claude_code)}[
        sys.argv[1]
    ]
    with tempfile.TemporaryDirectory() as home, contextlib.chdir(home), contextlib.redirect_stdout(sys.stderr):
        os.environ["HOME"] = home  # So that the agent reads nobody's settings or keys.
        answer = agent(json.load(sys.stdin)["prompt"])
    print(json.dumps(str(answer).strip()))
