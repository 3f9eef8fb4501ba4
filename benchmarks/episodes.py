"""Hundreds of sandboxed tool episodes at once, some of which fail; and what a long episode costs the engine.

    python benchmarks/episodes.py [--episodes 256]

A tiny random model samples every turn on the native engine. It cannot write a tool call, so the environment reads each
turn as a call to the shell. No episode goes on until all hold a sandbox. One in ten then fails: in its set-up, in a
step, or by hanging. The exit status is 1 if any row of the table is not as it must be. Linux only.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness import print_table

import treadle
from treadle.usercode.deadline import CALL_DEADLINE

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tiny

FAULTS = ("set-up", "step", "hang")
TURNS, LONG_TURNS = 3, 20
PARAMS = treadle.SamplingParams(max_tokens=200, stop_ids=tuple(range(3, 60)))


class Counting(treadle.ToolEnvironment):
    """Counts its turns in a shell variable. The reward is 1 if the count comes out right."""

    def __init__(self, task, sandboxes, turns, everyone):
        self.workspace, self.turns, self.everyone, self.calls = treadle.Workspace(sandboxes), turns, everyone, 0
        self.fault = task.columns.get("fault")
        super().__init__(task, [self.workspace.shell])

    async def reset(self):
        try:
            await self.workspace.shell(f"count={self.task.row}; sleep 600 &")
        finally:
            await self.everyone.wait()
        if self.fault == "set-up":
            raise OSError("the set-up failed")
        return await super().reset()

    async def step(self, action):
        if self.fault == "step":
            raise OSError("the step failed")
        if self.fault == "hang":
            # The collector's timeout must outlast the wait for everyone, so this episode's is brought forward.
            CALL_DEADLINE.get().reschedule(asyncio.get_running_loop().time() + 1)
            await self.workspace.shell("sleep 600")
        self.calls += 1
        call = json.dumps({"name": "shell", "arguments": {"command": "echo $((++count))"}})
        return await super().step(
            replace(action, text=f"<tool_call>{call}</tool_call>" if self.calls < self.turns else "done")
        )

    async def grade(self, answer):
        return float(await self.workspace.shell("echo $count") == f"{self.task.row + self.turns - 1}\n")

    async def close(self):
        await self.workspace.close()


class Everyone(asyncio.Barrier):
    """Notes the processes that exist at the moment when all episodes have arrived."""

    async def wait(self):
        if self.n_waiting == self.parties - 1:
            self.processes = descendants()
        await super().wait()


def parents():
    found = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            found[int(path.parent.name)] = int(path.read_text().rpartition(")")[2].split()[1])
    return found


def descendants():
    tree, found = parents(), set()
    while new := {pid for pid, parent in tree.items() if parent == os.getpid() or parent in found} - found:
        found |= new
    return found


def play(sampler, sandboxes, tasks, turns):
    everyone = Everyone(len(tasks))
    environment = partial(Counting, sandboxes=sandboxes, turns=turns, everyone=everyone)
    sizes = {"batch_size": len(tasks), "total": len(tasks), "group_size": 1}
    with treadle.Collector(environment, sampler, tasks, params=PARAMS, **sizes) as collector:
        (batch,) = collector
    return batch, everyone.processes


def crowd(model, count, scratch):
    faults = {row: FAULTS[row // 10 % len(FAULTS)] for row in range(0, count, 10)}
    tasks = [treadle.Task(f"task {row}", columns={"fault": faults.get(row)}, row=row) for row in range(count)]
    with closing(treadle.NativeSampler(model)) as sampler, closing(treadle.Sandboxes()) as sandboxes:
        sandboxes.check()
        files, start = set(scratch.iterdir()), time.perf_counter()
        batch, processes = play(sampler, sandboxes, tasks, TURNS)
        print(f"{time.perf_counter() - start:.1f} s:", dict(Counter(each.reason for each in batch)), file=sys.stderr)
        failed = [each.row for each in batch if each.status == "failed"]
        # Counted before the pool's own cleanup, which would hide an episode that left its sandbox open.
        return [
            ("episodes returned", len(batch), count),
            ("distinct tasks among them", len({each.row for each in batch}), count),
            ("failed", len(failed), len(faults)),
            ("failed without being made to", len(set(failed) - set(faults)), 0),
            ("earned full reward", sum(each.reward == 1 for each in batch), count - len(faults)),
            ("sandbox processes at once, two for each", len(processes), 2 * count),
            ("sandboxes left", sandboxes.created - sandboxes.destroyed, 0),
            ("processes left", len(processes & parents().keys() | descendants()), 0),
            ("temporary files and folders left", len(set(scratch.iterdir()) - files), 0),
        ]


def long_episode(model):
    with closing(treadle.NativeSampler(model)) as sampler, closing(treadle.Sandboxes()) as sandboxes:
        (episode,), _ = play(sampler, sandboxes, [treadle.Task("count")], LONG_TURNS)
        return [
            ("turns of the long episode", len(episode.turns), LONG_TURNS),
            # The last token is sampled and never read.
            ("tokens computed for it: its length less one", sampler._engine.computed_tokens, len(episode.tokens) - 1),
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--episodes", type=int, default=256)
    count = parser.parse_args().episodes
    with tempfile.TemporaryDirectory() as folder:
        tempfile.tempdir = os.environ["TMPDIR"] = folder
        model = treadle.load_model(tiny.make_model(Path(folder, "model"), max_position_embeddings=4096), device="cpu")
        rows = crowd(model, count, Path(folder)) + long_episode(model)
    print_table(["Count", "Found", "Must be"], rows)
    sys.exit(any(found != expected for _, found, expected in rows))


if __name__ == "__main__":
    main()
