import asyncio
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from treadle.rewards import Grader
from treadle.types import Task

PRELUDE = """
import asyncio, sys, time
from treadle.rewards import Grader
from treadle.types import Task
def grade(grader, text): return asyncio.run(grader.grade(text, Task("?", "8")))
"""


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def test_a_hung_reward_and_an_open_grader_let_the_process_exit_with_nothing_heavy_imported():
    script = r"""
grader = Grader({"math": 1, "hung": {"use": lambda completion, answer: time.sleep(600), "timeout": 0.1}})
print(grade(grader, r"\boxed{2^3}").parts, {"sympy", "math_verify", "torch"} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", PRELUDE + script], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, "{'math': 1.0, 'hung': None} set()\n", "")


@pytest.mark.parametrize(
    ("config", "quick", "endless"),
    [
        ({"math": {"timeout": 600}}, r"\boxed{2^3}", r"\boxed{9^{9^{9^{9^{9}}}}}"),
        ({"regex": {"timeout": 600, "pattern": "(a+)+$"}}, "a", "a" * 64 + "b"),
    ],
    ids=["math", "regex"],
)
def test_a_busy_worker_exits_when_its_parent_is_killed(config, quick, endless):
    script = f"grader = Grader({config}); print(grade(grader, {quick!r}), flush=True); grade(grader, {endless!r})"
    with subprocess.Popen([sys.executable, "-c", PRELUDE + script], stdout=subprocess.PIPE) as parent:
        try:
            parent.stdout.readline()
            [worker] = psutil.Process(parent.pid).children()
            idle = cpu_seconds(worker)
            wait_until(lambda: cpu_seconds(worker) > idle + 0.3)
        finally:
            parent.kill()
    try:
        wait_until(lambda: has_exited(worker))
    finally:
        if not has_exited(worker):
            worker.kill()


def test_a_worker_is_out_of_reach_of_ctrl_c_and_is_replaced_if_it_dies(new_children):
    with Grader("regex") as grader:
        assert asyncio.run(grader.grade("a", Task("?", "a"))).reward == 1
        [worker] = new_children()
        assert os.getpgid(worker.pid) != os.getpgrp()
        worker.send_signal(signal.SIGKILL)
        wait_until(lambda: has_exited(worker))
        assert asyncio.run(grader.grade("a", Task("?", "a"))).reward == 1


def test_a_cancelled_question_does_not_hold_up_or_answer_the_next():
    async def main(grader):
        await grader.grade("a", Task("?"))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(grader.grade("a" * 64 + "b", Task("?")), 0.2)
        return await asyncio.wait_for(grader.grade("a", Task("?")), 60)

    with Grader({"regex": {"pattern": "(a+)+$", "timeout": 600}}) as grader:
        assert asyncio.run(main(grader)).reward == 1
