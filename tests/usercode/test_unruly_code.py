"""Users' code that hangs, exits, crashes or returns nonsense."""

import asyncio
import logging
import os
import re
import sqlite3
import subprocess
import sys
import threading
import time
from functools import partial

import psutil
import pytest
import runs
from scripted import Scripted

import treadle
from treadle import SamplingParams, Step, Task
from treadle.chat import Chat
from treadle.environments.gateway import Agent
from treadle.rollout.episode import EpisodeRunner
from treadle.runtime import stalls
from treadle.usercode import children, deadline

HERE = re.compile(r"\(test_unruly_code\.py, line \d+\)")


@pytest.fixture
def play(tiny_folder, monkeypatch):
    monkeypatch.setattr(deadline, "GRACE_SECONDS", 0.3)

    def play(environment, episodes=1, reply="ok", **limits):
        sampler = Scripted(Chat(tiny_folder), lambda _: reply)
        runner = EpisodeRunner(environment, sampler, SamplingParams(max_tokens=200), **{"timeout": 0.5} | limits)

        async def all_of_them():
            return await asyncio.gather(*(runner.play(Task("hi", row=at), "g", at, 0) for at in range(episodes)))

        return [parts[0] for parts in asyncio.run(all_of_them())]

    return play


def spin():
    while True:
        pass


def sleep():
    time.sleep(30)


def leave():
    sys.exit(3)


def interrupt():
    raise KeyboardInterrupt


def shout():
    raise ValueError("x" * 5_000_000)


def run_out():
    next(iter(()))


async def deaf():
    for _ in range(10):
        try:  # noqa: SIM105
            await asyncio.sleep(1)
        except asyncio.CancelledError:
            pass


async def in_a_task(fault):
    async def inner():
        fault()

    await asyncio.create_task(inner())


class Async:
    """The episode of row 0 misbehaves, while the others wait for something."""

    def __init__(self, task, fault):
        self.task, self.fault = task, fault

    async def reset(self):
        return "hi"

    async def step(self, action):
        await asyncio.sleep(0.1 if self.task.row else 0.02)
        if self.task.row == 0 and (pending := self.fault()):
            await pending
        return Step(reward=1.0)


class Plain(Async):
    def __init__(self, task, fault):
        super().__init__(task, fault)
        self.database = sqlite3.connect(":memory:")  # It refuses any other thread.

    def reset(self):
        return "hi"

    def step(self, action):
        if self.task.row == 0:
            self.fault()
        return Step(reward=self.database.execute("SELECT 1").fetchone()[0])


FAULTS = {spin: "timeout", sleep: "timeout", leave: "error", interrupt: "error", shout: "error", run_out: "error"}
CASES = [(kind, fault, reason) for kind in (Async, Plain) for fault, reason in FAULTS.items()]
CASES += [(Async, deaf, "timeout"), (Async, partial(in_a_task, leave), "error")]
CASES += [(Async, partial(in_a_task, sleep), "timeout")]


@pytest.mark.parametrize(("kind", "fault", "reason"), CASES)
def test_only_the_faulty_episode_fails_and_it_names_the_line(play, kind, fault, reason):
    faulty, *others = play(partial(kind, fault=fault), episodes=4)
    assert (faulty.status, faulty.reason) == ("failed", reason)
    assert HERE.search(faulty.error) and len(faulty.error) < 2000
    assert [(each.status, each.reward) for each in others] == [("completed", 1.0)] * 3


@pytest.mark.parametrize(
    "fields",
    [
        {"reward": "1"},
        {"observation": 5},
        {"observation": ["a"]},
        {"rewards": [1]},
        {"counts": {"a": "b"}},
        {"reason": 1},
    ],
    ids=str,
)
def test_a_step_with_a_wrong_type_fails_its_episode(play, fields):
    class Wrong(Async):
        async def step(self, action):
            return Step(**fields)

    (failed,) = play(partial(Wrong, fault=None))
    assert failed.status == "failed" and f"whose {next(iter(fields))} is" in failed.error and HERE.search(failed.error)


def starters(marker):
    shell = f"sleep {marker}; true"  # So that it is a grandchild.

    async def awaited():
        await (await asyncio.create_subprocess_shell(shell)).wait()

    def run():
        subprocess.run(shell, shell=True)

    async def on_a_thread():
        await asyncio.to_thread(run)

    return {"run": run, "system": lambda: os.system(shell), "asyncio": awaited, "to_thread": on_a_thread}


def sleepers(marker):
    return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", marker]]


@pytest.mark.parametrize(
    ("who", "how"),
    [
        (Plain, "run"),
        (Plain, "system"),
        (Async, "run"),
        (Async, "system"),
        (Async, "asyncio"),
        (Async, "to_thread"),
        ("reward", "run"),
        ("reward off Linux", "run"),
        ("agent", "run"),
    ],
)
def test_a_call_that_is_cut_off_leaves_no_process(play, who, how, monkeypatch):
    start = starters(marker := f"40.{time.monotonic_ns()}")[how]
    if who == "reward off Linux":
        monkeypatch.setattr(children, "of_thread", children._waited_for)
    if who in ("reward", "reward off Linux"):
        with treadle.Grader({"slow": {"use": lambda completion: start(), "timeout": 0.5}}) as grader:
            error = asyncio.run(grader.grade("", Task("?"))).error
    elif who == "agent":
        with Agent(lambda url, task: start()) as agent:
            error = play(agent)[0].error
    else:
        error = play(partial(who, fault=start))[0].error
    assert "0.5 s" in error and HERE.search(error)
    runs.wait_until(lambda: not sleepers(marker), seconds=5)


def test_an_async_reward_that_blocks_costs_only_its_own_answer():
    async def reward(completion):
        await asyncio.sleep(0.02 if completion == "bad" else 0.1)
        return sleep() if completion == "bad" else 1.0

    with treadle.Grader({"own": {"use": reward, "timeout": 0.5}}) as grader:
        bad, good = asyncio.run(grader.grade_group(["bad", "good"], Task("?")))
        assert HERE.search(bad.error) and good.reward == asyncio.run(grader.grade("later", Task("?"))).reward == 1.0


def test_a_rewards_long_message_is_cut():
    with treadle.Grader(lambda completion: shout()) as grader:
        error = asyncio.run(grader.grade("", Task("?"))).error
    assert len(error) < 2000 and "4999000 more" in error and HERE.search(error)


def test_a_reward_from_python_that_crashes_the_interpreter_is_named(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import asyncio, ctypes, treadle\ndef letters(completion):\n    return ctypes.string_at(0)\n"
        "asyncio.run(treadle.Grader(letters).grade('', treadle.Task('?')))\n"
    )
    said = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=tmp_path).stderr
    assert re.search(r'(?s)Segmentation fault.*script.py", line 3', said)


@pytest.mark.parametrize("limits", [{"max_turns": 1}, {"max_episode_tokens": 400}], ids=str)
def test_a_tool_episode_that_a_limit_ends_is_graded(play, limits):
    class Counting(treadle.ToolEnvironment):
        def __init__(self, task):
            super().__init__(task, [self.up], treadle.ToolLimits(output_characters=10**7))
            self.count = 0

        def up(self) -> str:
            self.count += 1
            return "a " * 10**6 * ("max_episode_tokens" in limits)

        def grade(self, answer):
            return self.count + 0.5

    (cut,) = play(Counting, reply='<tool_call>{"name": "up", "arguments": {}}</tool_call>', timeout=30, **limits)
    assert (cut.status, cut.reward) == ("truncated", 1.5) and len(cut.tokens) < 1000


@pytest.mark.parametrize("on_main_thread", [True, False])
def test_a_callback_that_hangs_is_stopped_and_the_run_goes_on(run_config, caplog, on_main_thread):
    class Hangs:
        timeout = 0.3

        def on_step(self, step, metrics):
            sleep() if on_main_thread else spin()

    train = partial(treadle.train, run_config, {"steps": 2}, callbacks=[Hangs()])
    if on_main_thread:
        train()
    else:
        (thread := threading.Thread(target=train)).start()
        thread.join()
    assert len(re.findall(rf"Hangs.on_step was stopped after 0.3 s {HERE.pattern}", caplog.text)) == 2
    assert runs.last_step(run_config["out"]) == 2


def test_a_run_that_stalls_says_what_it_waits_for(run_config, caplog, monkeypatch):
    monkeypatch.setattr(stalls, "QUIET_SECONDS", 0.3)

    class Waits(Async):
        async def step(self, action):
            while not re.search(r"episodes of step 1.*16 at test_unruly_code.py, line \d+", caplog.text):
                await asyncio.sleep(0.05)
            return Step(reward=1.0)

    with caplog.at_level(logging.WARNING):
        settings = {"steps": 1, "environment.use": Waits, "environment.options": {"fault": 0}, "rollout.timeout": 20}
        assert runs.steps(treadle.train(run_config, settings))[0]["episodes/failed"] == 0


def test_an_evaluation_saves_every_conversation_of_an_agent(run_config, tmp_path):
    import gateway_agents

    def agent(url, task):
        for question in ("first", "second"):
            gateway_agents.ask(url, gateway_agents.user(question), max_tokens=2)
        return 1.0

    data = {"train": run_config["data"]["train"], "eval": {"dev": run_config["data"]["train"] + "@[:1]"}}
    config = {key: value for key, value in run_config.items() if key != "reward"} | {"data": data, "steps": 1}
    path = treadle.train(config, {"environment.agent": agent}).path
    saved = (path / "evals/step-000000.jsonl").read_text()
    assert saved.count("\n") == 1 and "first" in saved and "second" in saved
