"""When `treadle.train` returns or raises, its caller's process is as it was."""

import contextlib
import faulthandler
import gc
import logging
import os
import random
import resource
import signal
import subprocess
import sys
import time
import types

import psutil
import pytest
import runs
import torch

import treadle
from treadle.model.decoder import Decoder


def state():
    logger = logging.getLogger("treadle")
    return {
        "functions": [subprocess.Popen.__init__, signal.signal, signal.alarm, signal.setitimer, time.sleep],
        "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "logging": [logger.level, *logger.handlers, *logging.root.handlers],
        "variables": dict(os.environ),
        "path": list(sys.path),
        "modules": {
            name: module for name, module in sys.modules.items() if name.startswith(("treadle_user", "helpers"))
        },
        "collector": (gc.isenabled(), gc.get_freeze_count()),
        "faulthandler": faulthandler.is_enabled(),
        "files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()),
        "random": (random.getstate(), torch.get_rng_state().tolist()),
        "children": set(psutil.Process().children()),
    }


def models():
    return sum(type(each) is Decoder for each in gc.get_objects())


def project(folder, number):
    folder.mkdir()
    (folder / "helpers.py").write_text(f"NUMBER = {number}\n")
    (folder / "task.py").write_text(
        "import os, helpers\nos.environ['SET_BY_A_TASK'] = '1'\n"
        "def rows():\n    return [{'prompt': 'q', 'answer': helpers.NUMBER}]\n"
        "def score(completion, answer):\n    return 10 * helpers.NUMBER + int(answer)\n"
    )
    return {"data.train": f"{folder}/task.py:rows", "reward": f"{folder}/task.py:score", "out": folder / "run"}


def test_each_project_gets_its_own_neighbours_and_so_does_the_caller(run_config, tmp_path, monkeypatch):
    projects = {number: project(tmp_path / f"project{number}", number) for number in (1, 2, 3)}
    callers = types.ModuleType("helpers")
    callers.NUMBER, callers.__file__ = 3, str(tmp_path / "project3/helpers.py")
    monkeypatch.setitem(sys.modules, "helpers", callers)
    monkeypatch.syspath_prepend(tmp_path / "project3")
    before = state()
    for number in (1, 2):
        (step,) = runs.steps(treadle.train(run_config, projects[number] | {"steps": 1}))
        assert step["reward/mean"] == 11 * number and state() == before


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_stays_patched_and_the_model_is_freed(run_config, fails):
    def reward(completion):
        subprocess.run(["true"], check=True)
        return None if fails else len(set(completion))

    gc.collect()
    before, earlier = state(), models()
    gc.disable()  # Or a collection that happened to come would do the run's work.
    try:
        with pytest.raises(treadle.TreadleError) if fails else contextlib.nullcontext() as kept:
            treadle.train(run_config, {"steps": 1, "reward": reward})
        assert models() == earlier, kept
    finally:
        gc.enable()
    assert state() == before


def test_what_the_caller_froze_stays_frozen(run_config):
    gc.freeze()
    try:
        treadle.train(run_config, {"steps": 1, "reward": "exact"})
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()
