"""Runs code that a model wrote."""

from treadle.sandbox.config import SandboxConfig
from treadle.sandbox.pool import Sandboxes
from treadle.sandbox.protocol import CommandResult, Sandbox
from treadle.sandbox.workspace import Workspace

__all__ = ["CommandResult", "Sandbox", "SandboxConfig", "Sandboxes", "Workspace"]
