"""Code that is named by a file runs in worker processes."""

import asyncio
import json
import re
import subprocess
import sys
import threading
from contextlib import closing

import psutil
import pytest
from scripted import Scripted

from treadle import Grader, SamplingParams, Task, TreadleError, load_tasks
from treadle.chat import Chat
from treadle.inputs.environments import Environments, SharedSandboxes
from treadle.rollout.config import EnvironmentConfig
from treadle.rollout.episode import EpisodeRunner
from treadle.sandbox import SandboxConfig
from treadle.usercode.pool import sharing_workers

FAULTS = """import asyncio, ctypes, os, re, signal, sys, threading, time

def misbehave(how):
    if how == "crash":
        ctypes.string_at(0)
    if how == "hold":
        re.match("(a+)+$", "a" * 64 + "b")
    if how == "sleep":
        time.sleep(600)
    if how == "exit":
        os._exit(3)
"""
CAUSES = {
    "crash": r"Segmentation fault.* \(own.py, line 5\)",
    "hold": r" [\d.]+ s \(own.py, line 7\)",
    "sleep": r" [\d.]+ s \(own.py, line 9\)",
    "exit": "exited with status 3",
}


@pytest.fixture
def own(tmp_path):
    """Writes a file that starts with FAULTS, and gives its name. No worker may outlive the test."""
    before = set(psutil.Process().children())

    def write(text, name="f"):
        (tmp_path / "own.py").write_text(FAULTS + text)
        return f"{tmp_path / 'own.py'}:{name}"

    yield write
    assert set(psutil.Process().children()) <= before


def grade_all(grader, completions):
    return asyncio.run(grader.grade_group(completions, Task("?")))


@pytest.fixture
def play(tiny_folder):
    def play(settings, prompts, reply=lambda prompt: "ok", reward=None, timeout=60):
        with (
            sharing_workers(),
            closing(Grader(reward or (lambda completion: 0))) as grader,
            Environments(EnvironmentConfig(**settings), SharedSandboxes(SandboxConfig())) as environments,
        ):
            sampler, params = Scripted(Chat(tiny_folder), reply), SamplingParams(max_tokens=200)
            runner = EpisodeRunner(
                environments.environment(grader), sampler, params, timeout=timeout, max_turns=2, grader=grader
            )

            async def all_of_them():
                return await asyncio.gather(*(runner.play(Task(prompt), "g", 0, 0) for prompt in prompts))

            return [parts[0] for parts in asyncio.run(all_of_them())]

    return play


def call_with_prompt(prompt):
    """Calls the tool `f` with the word in brackets, and then ends."""
    call = {"name": "f", "arguments": {"how": re.search(r"\[\[(\w+)", prompt)[1]}}
    return "done" if '"how": "' + call["arguments"]["how"] in prompt else f"<tool_call>{json.dumps(call)}</tool_call>"


@pytest.mark.parametrize(("how", "kind"), [*((how, "") for how in CAUSES), ("crash", "async "), ("sleep", "async ")])
def test_a_rewards_fault_costs_only_its_own_answer(own, how, kind):
    wait = "await asyncio.sleep" if kind else "time.sleep"
    use = own(
        f"""
{kind}def f(completion):
    {wait}(0.2 if completion == 'ok' else 0.05)
    return misbehave(completion) or 1
"""
    )
    with Grader({"f": {"use": use, "timeout": 2}}) as grader:
        first, faulty, last = grade_all(grader, ["ok", how, "ok"])
        assert faulty.reward is None and re.search(CAUSES[how], faulty.error)
        assert [each.reward for each in (first, last, *grade_all(grader, ["ok"]))] == [1, 1, 1]


@pytest.mark.parametrize("how", ["crash", "hold", "sleep"])
def test_a_tools_crash_fails_only_its_own_episode_and_of_a_hang_the_model_is_told(own, play, how):
    tool = own("def f(how: str):\n    time.sleep(0.2 if how == 'ok' else 0.05)\n    return misbehave(how) or 'fine'")
    sound, faulty = play({"tools": [tool], "limits": {"seconds": 2}}, ["[[ok", f"[[{how}"], call_with_prompt)
    assert sound.status == "completed" and "fine" in sound.completion
    if how == "crash":
        assert (faulty.status, faulty.reward, faulty.mask.any()) == ("failed", None, False)
        assert re.search(CAUSES[how], faulty.error)
    else:
        assert faulty.status == "completed" and "f took over 2 s" in faulty.completion


COUNTING = """
import treadle
class f:
    def __init__(self, task):
        self.how, self.turns = task.prompt, 0
    async def reset(self):
        self.task = asyncio.current_task()
        return self.how
    def step(self, action):
        self.turns += 1
        time.sleep(0.2 if self.how == "ok" else 0.3)
        misbehave(self.how)
        return treadle.Step(reward=self.turns, observation="more")
    async def cut_short(self):
        return treadle.Step(reward=10 * (self.task is asyncio.current_task()), notes={"torch": "torch" in sys.modules})
"""


@pytest.mark.parametrize(("how", "reason"), [("crash", "error"), ("hold", "timeout"), ("sleep", "timeout")])
def test_an_environments_fault_fails_only_its_own_episode(own, play, how, reason):
    sound, faulty = play({"use": own(COUNTING)}, ["ok", how], timeout=2)
    assert (sound.reason, sound.reward, sound.notes) == ("turn_limit", 13, {"torch": "False"})
    assert (faulty.status, faulty.reason) == ("failed", reason) and re.search(CAUSES[how], faulty.error)


def test_an_agents_crash_fails_only_its_own_episode(own, play):
    agent = """
import json, urllib.request
def f(url, task):
    body = json.dumps({"model": "any", "messages": [{"role": "user", "content": "Hi"}]}).encode()
    request = urllib.request.Request(f"{url}/chat/completions", body, {"Content-Type": "application/json"})
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read()
    time.sleep(0.5 * (task.prompt == "ok"))
    return misbehave(task.prompt) or 1
"""
    sound, faulty = play({"agent": own(agent)}, ["ok", "crash"])
    assert (sound.reward, sound.parts, faulty.status) == (1, 1, "failed") and re.search(CAUSES["crash"], faulty.error)


ALARMED = """
def ring(number, frame):
    raise TimeoutError("too slow")
def f(how: str):
    signal.signal(signal.SIGALRM, ring)
    signal.alarm(1)
    try:
        return misbehave(how) or "in time"
    except TimeoutError as error:
        return str(error)
    finally:
        signal.alarm(0)
"""


@pytest.mark.parametrize("by_name", [True, False])
def test_a_tool_can_limit_itself_with_an_alarm(own, play, by_name):
    exec(FAULTS + ALARMED, members := {})
    prompts = ["[[ok", "[[sleep", *["[[hold"] * by_name]
    quick, *slow = play({"tools": [own(ALARMED) if by_name else members["f"]]}, prompts, call_with_prompt)
    assert "in time" in quick.completion and all("too slow" in each.completion for each in slow)


def test_calls_that_set_alarms_share_their_variables(own):
    text = "seen = []\ndef f(completion):\n    signal.alarm(0)\n    seen.append(1)\n    return len(seen)"
    with Grader(own(text)) as grader:
        assert sorted(each.reward for each in grade_all(grader, ["a"] * 4)) == [1, 2, 3, 4]


def test_a_coroutine_that_ignores_its_limit_or_blocks_while_it_prints_is_given_up(own):
    text = """
async def f(completion):
    while completion == "deaf":
        try:
            await asyncio.sleep(600)
        except asyncio.CancelledError:
            pass
    while completion == "loud":
        print(time.sleep(0.05))
    return 1
"""
    with Grader({"f": {"use": own(text), "timeout": 0.5}}) as grader:
        deaf, loud, sound = (grade_all(grader, [each])[0] for each in ("deaf", "loud", "ok"))
    assert "0.5 s (own.py, line 16)" in deaf.error and "0.5 s (own.py, line" in loud.error and sound.reward == 1


def test_a_reward_sees_the_variables_that_a_data_function_filled_even_after_a_crash(own):
    text = """
worth = {}
def rows():
    row = {}
    for at in range(10**9):
        row["prompt"], worth[str(at)] = str(at), at
        yield row
def failing():
    yield from [{"prompt": "a"}] * 2
    raise ValueError("no more")
def f(completion):
    return misbehave(completion) or worth.get(completion, 0)
"""
    with sharing_workers(), Grader(own(text)) as grader:
        assert [task.prompt for task in load_tasks(own(text, "rows") + "@[:6]")] == [*"012345"]
        assert [grade_all(grader, [each])[0].reward for each in ("5", "exit", "5")] == [5, None, 5]
        with pytest.raises(TreadleError, match=r"failed at row 3: ValueError: no more \(own.py"):
            load_tasks(own(text, "failing"))


def test_hundreds_of_calls_wait_at_once_and_a_tool_shares_its_variables_with_a_reward(own, play):
    text = """
everyone, met = threading.Barrier(150, timeout=60), []
def f(how: str):
    met.append(how)
    return everyone.wait()
async def score(completion):
    return len(met)
"""
    episodes = play({"tools": [own(text)]}, ["[[ok"] * 150, call_with_prompt, reward=own(text, "score"))
    assert [each.reward for each in episodes] == [150] * 150 and len({each.completion for each in episodes}) == 150


def test_a_reward_prints_here_and_its_files_are_flushed_at_the_end(own, capsys, tmp_path):
    text = f"""
log = open({str(tmp_path / "log")!r}, 'w')
def f(completion):
    print(completion, end='')
    return log.write(completion)
"""
    with Grader(own(text)) as grader:
        assert grade_all(grader, ["café"])[0].reward == 4
    assert capsys.readouterr().out == (tmp_path / "log").read_text() == "café"


def test_a_worker_gives_the_grades_that_this_process_would(own):
    text = """
import decimal, enum, numpy
class Thing:
    def __repr__(self):
        return "a thing"
class Word(enum.StrEnum):
    GOOD = "good"
RESULTS = [numpy.float32(0.5), numpy.True_, decimal.Decimal("0.25"), None, float("nan"), "1", Thing(), [1]]
RESULTS += [{"score": numpy.int64(2), "size": 3, "word": Word.GOOD}]
def f(completion):
    return RESULTS[int(completion)]
def group(completions, log_metric, log_extra, **others):
    log_metric("step", others["trainer_state"].global_step)
    log_extra("why", [Thing()] * len(completions))
    return numpy.arange(len(completions))
"""
    exec(FAULTS + text, members := {})
    completions = [str(at) for at in range(len(members["RESULTS"]))]
    with Grader([own(text), own(text, "group")]) as named, Grader([members["f"], members["group"]]) as given:
        grades = grade_all(named, completions)
        assert grades == grade_all(given, completions) and grades[1].reward == 2


def test_score_grades_every_prompt_with_a_function_for_trl_and_its_worker_needs_no_torch(own, tmp_path):
    use = own(
        "def f(completions, **others):\n    return [others['trainer_state'].global_step + 1 - ('torch' in sys.modules)]"
    )
    rows = "".join(json.dumps({"prompt": str(at), "completion": "c"}) + "\n" for at in range(6))
    shown = subprocess.check_output(
        [sys.executable, "-m", "treadle", "score", "-", "--reward", use], input=rows, text=True
    )
    assert [json.loads(line)["reward"] for line in shown.splitlines()] == [1] * 6


@pytest.mark.slow
def test_calls_that_race_to_import_transformers_all_get_it(own, tmp_path):
    replacing = """
import sys, time, types
time.sleep(0.3)
new = sys.modules[__name__] = types.ModuleType(__name__)
new.ONE = 1
"""
    (tmp_path / "quick").mkdir()
    (tmp_path / "quick/transformers.py").write_text(replacing)  # As the real one does, in a tenth of the time.
    text = f"sys.path.insert(0, {str(tmp_path / 'quick')!r})\ndef f(completion):\n    from transformers import ONE\n"
    with Grader(own(text + "    return ONE")) as grader:
        assert [each.reward for each in grade_all(grader, ["a"] * 4)] == [1] * 4


def test_a_new_worker_runs_the_file_as_it_was_at_the_start(own):
    with Grader(own("def f(completion):\n    return misbehave(completion) or 1")) as grader:
        own("def f(completion):\n    return 2")
        assert [grade_all(grader, [each])[0].reward for each in ("exit", "ok")] == [None, 1]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("misbehave('crash')", {}, "could not be imported.*" + CAUSES["crash"]),
        ("1 / 0", {}, r"could not be imported: ZeroDivisionError.*line 12"),
        ("class f: pass", {}, "f is a class"),
        ("def f(completion, lock): pass", {"lock": threading.Lock()}, "'lock' cannot be copied"),
    ],
)
def test_what_cannot_run_in_a_worker_is_refused_at_once(own, text, options, message):
    with pytest.raises(TreadleError, match=message):
        Grader({"f": {"use": own(text), **options}})


def test_a_worker_that_holds_the_interpreter_ends_with_a_killed_parent_and_so_do_its_children(own):
    use = own(
        """
import subprocess
def f(completion):
    subprocess.Popen(['sleep', '600'])
    os.write(1, b'in\\n')
    misbehave('hold')
"""
    )
    script = f"import asyncio, treadle; asyncio.run(treadle.Grader({use!r}).grade('', treadle.Task('?')))"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        try:
            assert parent.stdout.readline() == b"in\n"
            family = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.kill()
        assert len(family) == 3 and parent.stdout.read() == b""  # Each of them held that pipe open.
