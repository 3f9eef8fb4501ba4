"""Builds what `[environment]` asks for."""

import inspect
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from treadle.config.run import Config
from treadle.errors import TreadleError, suggest
from treadle.rewards import Grader
from treadle.rollout.config import ToolLimits
from treadle.rollout.environment import EnvironmentFactory, Graded, PromptEnvironment
from treadle.rollout.episode import Driver
from treadle.rollout.gateway import Agent
from treadle.rollout.sandbox import Sandboxes, Workspace
from treadle.rollout.sandbox.config import SandboxConfig
from treadle.rollout.tool_environment import ToolEnvironment
from treadle.rollout.tools import Tool, submit
from treadle.runtime.plugins import is_reference, load_callable
from treadle.types import Task

SANDBOXED = ("python", "shell", "editor")


class Environments(ExitStack):
    """Holds what a run's episodes share, until it is closed."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._config, self._sandbox_config = config.environment, config.sandbox
        self._wanted_sandboxes = self._wanted_limits = False
        self._schemas: list[dict[str, Any]] = []
        self._factory = self._own() if self._config.use else self._tools() if self._config.tools else PromptEnvironment
        if config.sandbox != SandboxConfig() and not self._wanted_sandboxes:
            raise TreadleError("[sandbox] is set, but no tool or environment of this run uses a sandbox.")
        if self._config.limits != ToolLimits() and not self._wanted_limits:
            raise TreadleError("environment.limits needs environment.tools, or an environment that takes `limits`.")

    def offer_tools(self, tasks: list[Task]) -> list[Task]:
        """Rows as the model will meet them, so that lengths are checked and replies learnt with the tools in view."""
        return [replace(task, tools=self._schemas) for task in tasks] if self._schemas else tasks

    def graded_by(self, grader: Grader | None) -> EnvironmentFactory | Driver:
        config = self._config
        if config.kind in ("agent", "command"):
            agent = load_callable(config.agent) if config.agent else list(config.command)
            return self.enter_context(Agent(agent, grader=grader, options=config.options))
        return partial(Graded, grader=grader, environment=self._factory) if grader else self._factory

    @cached_property
    def _sandboxes(self) -> Sandboxes:
        self._wanted_sandboxes = True
        sandboxes = self.enter_context(closing(Sandboxes(self._sandbox_config)))
        sandboxes.check()
        return sandboxes

    def _own(self) -> EnvironmentFactory:
        own, options = load_callable(str(self._config.use)), dict(self._config.options)
        signature = inspect.signature(own)
        if "sandboxes" in signature.parameters:
            options["sandboxes"] = self._sandboxes
        if "limits" in signature.parameters and "limits" not in options:
            options["limits"], self._wanted_limits = self._config.limits, True
        try:
            signature.bind("task", **options)
        except TypeError as error:
            raise TreadleError(f"{self._config.use} must take a task and environment.options: {error}.") from error
        return partial(own, **options)

    def _tools(self) -> EnvironmentFactory:
        tools: list[Tool | str] = []
        for name in self._config.tools:
            if not (name in (*SANDBOXED, "submit") or is_reference(name)):
                hint = suggest(name, (*SANDBOXED, "submit"))
                raise TreadleError(f"Unknown tool {name!r}. {hint} Your own is written as file.py:function.")
            tools.append(name if name in SANDBOXED else Tool(submit if name == "submit" else load_callable(name)))
        sandboxes = self._sandboxes if set(SANDBOXED) & set(self._config.tools) else None
        seconds = self._sandbox_config.seconds
        if sandboxes and seconds > max(self._config.limits.seconds, SandboxConfig().seconds):
            raise TreadleError(
                f"sandbox.seconds is {seconds:g}, but a tool's call is stopped after {self._config.limits.seconds:g}. "
                "Raise environment.limits.seconds."
            )
        self._wanted_limits = True
        factory = partial(_ConfiguredTools, tools=tools, sandboxes=sandboxes, limits=self._config.limits)
        self._schemas = factory(Task("")).schemas
        return factory


class _ConfiguredTools(ToolEnvironment):
    def __init__(self, task: Task, tools: list[Tool | str], sandboxes: Sandboxes | None, limits: ToolLimits) -> None:
        self._workspace = Workspace(sandboxes) if sandboxes else None
        functions: list[Any] = [getattr(self._workspace, tool) if isinstance(tool, str) else tool for tool in tools]
        super().__init__(task, functions, limits)

    async def close(self) -> None:
        if self._workspace:
            await self._workspace.close()
