"""Runs one of `worker_main`'s checks in a child process: only a process can be stopped in the middle of anything."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from treadle.rewards.reward import Ungraded
from treadle.runtime.threads import in_thread

_START_SECONDS = 120.0


class Worker:
    """A checker process. It starts on first use, takes one question at a time, and is replaced after any failure."""

    def __init__(self, check: str, timeout: float) -> None:
        # Run by path, it imports nothing of ours; -P keeps our modules from shadowing others.
        self._command = [sys.executable, "-P", str(Path(__file__).with_name("worker_main.py")), check]
        self._timeout = timeout
        self._turn = asyncio.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    async def score(self, expected: str, given: str) -> float:
        """Asks the checker. Neither the wait for a turn nor the start of the process counts toward the deadline."""
        async with self._turn:
            try:
                if self._process is None or self._process.poll() is not None:
                    await self._start()
                async with asyncio.timeout(self._timeout):
                    return await self._exchange(json.dumps([expected, given]) + "\n")
            except BaseException:
                self.stop()  # Or its late reply would pass for the next question's.
                raise

    def stop(self) -> None:
        process = self._process
        self._process = None
        if process is not None:
            with contextlib.suppress(BrokenPipeError), process:  # Closes the pipes and reaps it.
                process.kill()

    async def _start(self) -> None:
        self.stop()
        # In a session of its own, it is out of reach of the terminal's Ctrl-C.
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            env=os.environ | {"PYTHONHASHSEED": "0"},  # As when reasoning-gym's rows were made.
        )
        try:
            async with asyncio.timeout(_START_SECONDS):
                await self._exchange("")
        except TimeoutError:
            raise Ungraded(f"the checker did not start within {_START_SECONDS:g} s") from None

    async def _exchange(self, request: str) -> float:
        process = self._process

        def exchange() -> float:
            assert process is not None and process.stdin is not None and process.stdout is not None
            process.stdin.write(request.encode())
            process.stdin.flush()
            line = process.stdout.readline()
            if not line:
                raise Ungraded(f"the checker exited with status {process.wait()}")
            reply = json.loads(line)
            if "error" in reply:
                raise Ungraded(reply["error"])
            return reply["result"]

        return await in_thread(exchange)
