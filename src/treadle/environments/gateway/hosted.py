"""An agent that is named by a file, which runs in a worker process."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from treadle.environments.gateway.programs import AgentFailure, AgentFunction, Program
from treadle.types import Task
from treadle.usercode.blame import Described, Displaced, describe, raised_at
from treadle.usercode.functions import portable
from treadle.usercode.importing import UsersFile
from treadle.usercode.pool import Hosted
from treadle.usercode.wire import Call
from treadle.usercode.worker import UsersWorker

T = TypeVar("T")


@dataclass(frozen=True)
class _InWorker:
    worker: UsersWorker
    code: Hosted
    options: Mapping[str, Any]
    patience: float

    async def run(self, url: str, task: Task) -> object:
        call = Call(_run, (self.code.file, self.code.name, self.options, url, task), patience=self.patience)
        try:
            result, failure = await self.worker.ask(call)
        except TimeoutError as error:
            raise AgentFailure(f"The agent stood still for {self.patience:g} s{raised_at(error)}.", "timeout") from None
        except Described as error:
            raise AgentFailure(f"The agent failed with {error}") from None
        if failure:
            raise AgentFailure(failure)
        return result


class HostedAgent:
    def __init__(self, code: Hosted, options: Mapping[str, Any]) -> None:
        self._code = code
        self._options = dict(options)
        code.check_sendable(self._options)
        code.examine(_check, self._options)

    async def play(self, play: Callable[[Program], Awaitable[T]], timeout: float) -> T:
        """An episode that went with the shared worker is played again, in a worker of its own."""
        with contextlib.suppress(Displaced):
            # A worker that stands still must be found before the other agents in it run out of time.
            return await play(_InWorker(await self._shared(), self._code, self._options, timeout / 2))
        async with contextlib.AsyncExitStack() as stack:
            try:
                worker = await stack.enter_async_context(self._code.for_one_episode())
            except (Described, Displaced, TimeoutError) as error:
                return await play(_Lost(describe(error)))
            with contextlib.suppress(Displaced):
                return await play(_InWorker(worker, self._code, self._options, timeout))
        return await play(_Lost("its process was lost"))

    async def _shared(self) -> UsersWorker:
        try:
            return await self._code.shared()
        except (Described, TimeoutError) as error:  # Its file could not be imported again.
            raise Displaced("") from error


@dataclass(frozen=True)
class _Lost:
    cause: str

    async def run(self, url: str, task: Task) -> object:
        raise AgentFailure(f"The agent could not start: {self.cause}")


async def _check(file: UsersFile, name: str, options: Mapping[str, Any]) -> None:
    AgentFunction(file.member(name), options)


async def _run(file: UsersFile, name: str, options: Mapping[str, Any], url: str, task: Task) -> tuple[Any, str]:
    try:
        return portable(await AgentFunction(file.member(name), options).run(url, task)), ""
    except AgentFailure as failure:
        return None, str(failure)
