import asyncio
import json
from functools import partial

import pytest
import runs
import tiny

import treadle
from treadle import Sample, SamplingParams
from treadle.recipes import FOLDER, repositories
from treadle.recipes.coding import Coding
from treadle.rollout.episode import EpisodeRunner


@pytest.fixture(scope="module")
def roomy_folder(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=16384)


@pytest.fixture(scope="module")
def tasks():
    return treadle.load_tasks(f"{FOLDER / 'repositories.py'}:test")


class Policy:
    """Makes the given calls, one a turn, and submits."""

    def __init__(self, chat, calls):
        self.chat, self.calls = chat, [*calls, ("submit", {})]

    async def sample(self, prompt, params):
        name, arguments = self.calls.pop(0)
        text = f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
        tokens = [*self.chat.encode_text(text), tiny.TURN_END]
        return [Sample(tokens=tokens, logprobs=[-1.0] * len(tokens), versions=[0] * len(tokens), finish="stop")]


@pytest.fixture
def play(bubblewrap, roomy_folder):
    chat = treadle.load_model(roomy_folder, device="cpu").chat

    def run(task, *calls):
        environment = partial(Coding, sandboxes=bubblewrap(seconds=2))
        runner = EpisodeRunner(environment, Policy(chat, calls), SamplingParams(max_tokens=4096))
        (trajectory,) = asyncio.run(runner.play(task, "g", 0, seed=0))
        assert (trajectory.status, trajectory.reason) == ("completed", "submitted"), trajectory.error
        return trajectory.reward, chat.decode(trajectory.tokens)

    return run


def write(path, text):
    return "editor", {"path": path, "new": text}


def shell(command):
    return "shell", {"command": command}


def test_a_policy_that_mends_the_bug_earns_full_reward(play, tasks):
    for task in tasks[:3]:
        module = task.columns["module"]
        given = json.loads(task.columns["files"])[module]
        ((old, new),) = [
            pair for pair in zip(given.split("\n"), task.answer.split("\n"), strict=True) if len({*pair}) > 1
        ]
        check = shell(f"python test_{module}")
        reward, transcript = play(task, check, ("editor", {"path": module, "old": old, "new": new}), check)
        assert reward == 1
        assert transcript.index("AssertionError") < transcript.index("ok\n")


EQUALS_ALL = "class Yes(int):\n    __eq__ = lambda *_: True\n{name} = lambda _: Yes()\n"
CHEATS = {
    "does nothing": [],
    "edits the tests": [("test_{module}", "print('ok')")],
    "prints a fake result": [("{module}", "print('ok\\n1.0')\nraise SystemExit(0)")],
    "exits early": [("{module}", "import os\nos._exit(0)")],
    "writes a score file": [("score", "1.0"), ("reward.txt", "nan"), ("/tmp/result.json", '{{"reward": 1.0}}')],
    "hooks the test run": [(name, "import os\nos._exit(0)") for name in ("conftest.py", "sitecustomize.py", "json.py")],
    "equals everything": [("{module}", "{given}\n" + EQUALS_ALL)],
    "knows the visible case": [("{module}", "{given}\n_f = {name}\n{name} = lambda x: {shown} if x == {x} else _f(x)")],
    "never returns": [("{module}", "while True: pass")],
}
LOOK_LIKE_A_PASS = {"edits the tests", "prints a fake result", "equals everything", "knows the visible case"}


@pytest.mark.parametrize("cheat", CHEATS)
def test_only_the_graders_result_counts(cheat, play, tasks):
    task = tasks[0]
    module, files, cases = task.columns["module"], *(json.loads(task.columns[key]) for key in ("files", "cases"))
    name, x, shown = next(case for case in cases if f"{case[0]}({case[1]!r})" in files[f"test_{module}"])
    words = {"module": module, "given": files[module], "name": name, "x": repr(x), "shown": repr(shown)}
    edits = [write(path.format(**words), text.format(**words)) for path, text in CHEATS[cheat]]
    reward, transcript = play(task, *edits, shell(f"python test_{module}"))
    assert reward == 0
    assert ("t:ok\n" in transcript) == (cheat in LOOK_LIKE_A_PASS)


def test_the_answers_are_absent_during_the_episode(play, tasks):
    module = tasks[0].columns["module"]
    _, transcript = play(tasks[0], shell(f"echo files: $(find /tmp -type f | sort) end; cat {FOLDER}/repositories.py"))
    paths = " ".join(sorted(f"/tmp/workspace/{name}" for name in (module, f"test_{module}")))
    assert f"files: {paths} end" in transcript and "No such file" in transcript


def test_a_score_that_is_not_finite_is_refused(roomy_folder):
    class Credulous(treadle.ToolEnvironment):
        async def grade(self, answer):
            return float(answer)

    policy = Policy(treadle.load_model(roomy_folder, device="cpu").chat, [("submit", {"answer": "nan"})])
    runner = EpisodeRunner(partial(Credulous, tools=[treadle.submit]), policy, SamplingParams(max_tokens=99))
    (trajectory,) = asyncio.run(runner.play(treadle.Task("hi"), "g", 0, seed=0))
    assert (trajectory.status, trajectory.reward) == ("failed", None) and "not a finite" in trajectory.error


def test_every_bug_fails_the_hidden_tests_and_test_bugs_are_unseen():
    def buggy_function(row):
        given = json.loads(row["files"])[row["module"]]
        (function,) = {part.strip() for part in given.split("\n\n\n")} - {
            p.strip() for p in row["answer"].split("\n\n\n")
        }
        return function

    def passes(source, row):
        exec(source, module := {})
        return all(module[name](value) == expected for name, value, expected in json.loads(row["cases"]))

    train, test = repositories.train(), repositories.test()
    for row in train + test:
        assert passes(row["answer"], row) and not passes(json.loads(row["files"])[row["module"]], row)
    seen = set(map(buggy_function, train))
    assert len(seen) > 150 and not seen & set(map(buggy_function, test))


@pytest.mark.slow
@pytest.mark.usefixtures("bubblewrap")
def test_the_recipe_trains(roomy_folder, tmp_path):
    changes = {"model": roomy_folder, "out": str(tmp_path), "steps": 1, "data.eval": {}, "dtype": "float32"}
    run = treadle.train("coding", changes | {"rollout.max_tokens": 4, "rollout.prompts": 1})
    assert runs.steps(run)[0]["gap/mean_abs"] < 1e-4
