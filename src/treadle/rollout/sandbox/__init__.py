"""Runs code that a model wrote."""

from treadle.rollout.sandbox.config import SandboxConfig
from treadle.rollout.sandbox.pool import Sandboxes
from treadle.rollout.sandbox.protocol import CommandResult, Sandbox
from treadle.rollout.sandbox.workspace import Workspace

__all__ = ["CommandResult", "Sandbox", "SandboxConfig", "Sandboxes", "Workspace"]
