import asyncio
import resource
from functools import partial

import pytest

from treadle import SamplingParams, Task
from treadle.config.loading import load_config
from treadle.engine.native import NativeSampler
from treadle.environments.tool_environment import ToolEnvironment
from treadle.errors import EnvironmentBroken, TreadleError
from treadle.inputs.environments import Environments, SharedSandboxes
from treadle.rollout.episode import EpisodeRunner
from treadle.run.warmup import warmup_config
from treadle.sandbox import CommandResult, SandboxConfig, Sandboxes, Workspace
from treadle.usercode.deadline import CALL_DEADLINE


class Own:
    """A user's sandbox, which says how many commands are running in all of its kind."""

    busy = 0

    def __init__(self, config):
        self.deletes = 0

    async def start(self):
        pass

    async def run(self, command, stdin=""):
        Own.busy += 1
        await asyncio.sleep(0.05)
        Own.busy -= 1
        return CommandResult(str(Own.busy + 1), 0)

    async def close(self):
        pass


class HalfStarted(Own):
    async def start(self):
        raise OSError("no quota")


class Stubborn(Own):
    async def close(self):
        self.deletes += 1
        if self.deletes < 3:
            raise OSError("try later")


def own(name, **settings):
    return Sandboxes(SandboxConfig(use=f"{__file__}:{name}", **settings))


class BadSetUp(ToolEnvironment):
    def __init__(self, task, sandboxes):
        self.workspace = Workspace(sandboxes)
        super().__init__(task, [self.workspace.shell])

    async def reset(self):
        await self.workspace.shell("true")
        raise KeyError("fixture")

    async def close(self):
        await self.workspace.close()


def test_a_set_up_that_raises_leaks_no_sandbox(bubblewrap, tiny_model):
    pool = bubblewrap()
    runner = EpisodeRunner(partial(BadSetUp, sandboxes=pool), NativeSampler(tiny_model), SamplingParams(max_tokens=1))
    for attempt in range(3):
        (trajectory,) = asyncio.run(runner.play(Task("hi"), "g", attempt, seed=0))
        assert trajectory.status == "failed" and "fixture" in trajectory.error
    assert (pool.created, pool.destroyed) == (3, 3)


def test_a_sandbox_that_half_started_is_deleted():
    pool = own("HalfStarted")
    with pytest.raises(EnvironmentBroken, match="no quota"):
        asyncio.run(pool.open())
    assert (pool.created, pool.destroyed) == (1, 1)


def test_a_failed_delete_is_reported_and_tried_again(caplog):
    pool = own("Stubborn")
    pool.check()
    assert "try later" in caplog.text
    pool.close()
    assert "1 of 1 sandboxes could not be deleted" in caplog.text and pool.destroyed == 0
    pool.close()
    assert (pool.created, pool.destroyed) == (1, 1)


@pytest.mark.parametrize("delay", [0, 0.002, 0.01])
def test_a_start_that_is_cancelled_leaks_no_sandbox(delay, bubblewrap):
    pool = bubblewrap()

    async def run():
        opening = asyncio.create_task(pool.open())
        await asyncio.sleep(delay)
        if not opening.cancel():
            await opening.result().close()
        await asyncio.wait([opening])

    asyncio.run(run())
    assert (pool.created, pool.destroyed) == (1, 1)


def test_commands_take_turns_and_the_wait_is_off_the_clock():
    pool = own("Own", concurrency=2)

    async def episode():
        async with asyncio.timeout(1) as deadline:  # The line takes 1.5 s.
            CALL_DEADLINE.set(deadline)
            reply = await Workspace(pool).shell("")
            assert deadline.when() is not None
            return reply

    async def run():
        return await asyncio.gather(*(episode() for _ in range(60)))

    assert max(map(int, asyncio.run(run()))) == 2
    pool.close()
    assert (pool.created, pool.destroyed) == (60, 60)


@pytest.mark.parametrize("script", [None, "echo 'bwrap: No permissions' >&2; exit 1"], ids=["missing", "refused"])
def test_without_bubblewrap_the_error_says_how_to_get_it(script, tmp_path, monkeypatch):
    if script:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\n{script}")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    cause = "No permissions" if script else "no `bwrap`"
    with pytest.raises(TreadleError, match=f"{cause}.*apt install bubblewrap.*unsafe"):
        Sandboxes().check()


def test_no_isolation_comes_with_a_warning_and_a_wrong_name_with_a_hint(caplog):
    Sandboxes(SandboxConfig(use="unsafe"))
    assert "can read and change your files" in caplog.text
    with pytest.raises(TreadleError, match="Did you mean 'bubblewrap'"):
        Sandboxes(SandboxConfig(use="bubblewarp"))
    with pytest.raises(TreadleError, match="has no start or run method"):
        own("BadSetUp")


def test_a_thousand_sandboxes_have_room_for_their_sockets():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        own("Own")
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 1024
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def with_own_sandbox(changes):
    data = {"model": "any", "reward": "exact", "data": {"train": "rows.jsonl"}, "environment": {"tools": ["python"]}}
    return load_config(data, {"sandbox.use": f"{__file__}:Own"} | changes)


def test_a_warm_up_with_no_evaluation_keeps_the_runs_sandbox():
    config = with_own_sandbox({"warmup.data": "shown.jsonl"})
    assert warmup_config(config).sandbox == config.sandbox


def test_a_commands_time_is_not_silently_cut_to_a_calls():
    def open_and_close(config):
        with SharedSandboxes(config.sandbox) as sandboxes:
            Environments(config.environment, sandboxes).close()

    with pytest.raises(TreadleError, match=r"Raise environment\.limits\.seconds"):
        open_and_close(with_own_sandbox({"sandbox.seconds": 300}))
    open_and_close(with_own_sandbox({"sandbox.seconds": 300, "environment.limits.seconds": 310}))
