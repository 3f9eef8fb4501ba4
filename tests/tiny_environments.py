"""Environments that tests name in configs."""

import asyncio
import random
import time
from pathlib import Path

from treadle import Action, Step, ToolEnvironment


class Letters:
    """Rewards letters, over `turns` turns."""

    def __init__(self, task, turns=1):
        self.task, self.turns = task, turns

    async def reset(self):
        return self.task.prompt

    async def step(self, action):
        self.turns -= 1
        reward = sum(c.isascii() and c.isalpha() for c in action.text) / 8
        return Step(reward=reward, observation="go on" if self.turns else None)

    async def close(self):
        pass


class SlowRow(Letters):
    """One row always takes three updates, or a second if the trainer stops to wait for it."""

    def __init__(self, task, out, row):
        super().__init__(task)
        self.metrics, self.slow = Path(out, "metrics.jsonl"), task.row == row

    async def step(self, action):
        start, since = self._steps(), time.monotonic()
        seen = start
        while self.slow and seen < start + 3 and time.monotonic() - since < 1:
            await asyncio.sleep(0.005)
            if self._steps() != seen:
                seen, since = self._steps(), time.monotonic()
        return await super().step(action)

    def _steps(self):
        return self.metrics.read_text().count("\n")


class OneFaulty(Letters):
    """The first episode of row 1 fails in the given way."""

    struck = set()  # noqa: RUF012

    def __init__(self, task, fault, run):
        super().__init__(task)
        self.fault = fault if task.row == 1 and run not in self.struck else None
        if self.fault:
            self.struck.add(run)

    async def step(self, action):
        if self.fault == "raise":
            raise OSError("the tool is gone")
        if self.fault == "hang":
            await asyncio.Event().wait()
        return await super().step(action)


class Stuck(Letters):
    async def reset(self):
        await asyncio.Event().wait()


class Spelling(ToolEnvironment):
    """Sends whatever a random model writes to a tool, twice. A run's first episode crashes."""

    begun = set()  # noqa: RUF012

    def __init__(self, task, run):
        super().__init__(task, [self.spell])
        self.crashes, self.words = run not in self.begun, []
        self.begun.add(run)

    def spell(self, word: str) -> int:
        self.words.append(word)
        return len(word)

    async def reset(self):
        if self.crashes:
            raise OSError("no sandbox")
        return await super().reset()

    async def step(self, action):
        word = "".join(c for c in action.text if c.isascii() and c.isalpha())
        call = f'<tool_call>{{"name": "spell", "arguments": {{"word": "{word}"}}}}</tool_call>'
        return await super().step(Action(call if len(self.words) < 2 else word, action.tokens, True))

    async def grade(self, answer):
        return sum(map(len, self.words)) / 10


class Gated(Letters):
    """Between its two turns of the given step, it waits until the folder holds `open`."""

    def __init__(self, task, folder, step):
        super().__init__(task, turns=2)
        self.folder, self.gated_step = Path(folder), step

    async def step(self, action):
        steps_made = (self.folder / "run/metrics.jsonl").read_text().count("\n")
        while steps_made + 1 == self.gated_step and not (self.folder / "open").exists():
            (self.folder / "waiting").touch()
            await asyncio.sleep(0.05)
        return await super().step(action)


class Jittery(Letters):
    """Takes a different time in each run, so that the engine's batches differ."""

    def __init__(self, task):
        super().__init__(task, turns=2)

    async def step(self, action):
        await asyncio.sleep(random.random() / 100)
        return await super().step(action)
