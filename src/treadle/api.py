"""What `import treadle` offers. A name that is here keeps working in every later release."""

from treadle.algorithms.algorithm import Algorithm
from treadle.algorithms.config import AlgorithmConfig
from treadle.chat import Chat
from treadle.config.loading import load_config
from treadle.config.run import Config
from treadle.data import load_tasks, read_rows
from treadle.engine.config import EngineConfig
from treadle.engine.native import NativeSampler
from treadle.errors import TreadleError
from treadle.learner.config import LearnerConfig
from treadle.learner.local import LocalLearner
from treadle.loop.callbacks.users import STOP
from treadle.loop.launch import Run, train
from treadle.model.config import LoraConfig
from treadle.model.loading import load_model
from treadle.producers.dispatching import dispatch
from treadle.queue.sqlite import SqliteQueue
from treadle.queue.transfer import TransferQueue
from treadle.remote.connection import Connection
from treadle.remote.learner import RemoteLearner
from treadle.remote.sampler import RemoteSampler
from treadle.remote.vllm import VllmSampler
from treadle.remote.vllm.config import VllmConfig
from treadle.rewards import Grader
from treadle.rollout.collector import Collector
from treadle.rollout.config import ToolLimits
from treadle.rollout.environment import Action, Environment, Opening, Step
from treadle.rollout.gateway import Agent
from treadle.rollout.graded import SingleTurn
from treadle.rollout.sandbox import CommandResult, Sandbox, Sandboxes, Workspace
from treadle.rollout.sandbox.config import SandboxConfig
from treadle.rollout.tool_environment import ToolEnvironment
from treadle.rollout.tools import EnvironmentBroken, Submission, ToolError, submit
from treadle.run.exporting import export
from treadle.run.scoring import evaluate
from treadle.types import (
    AdamStep,
    Learner,
    PassResult,
    Queue,
    Row,
    Sample,
    Sampler,
    SamplingParams,
    Scores,
    Task,
    Trajectory,
    Turn,
    Weights,
)

__all__ = [
    "STOP",
    "Action",
    "AdamStep",
    "Agent",
    "Algorithm",
    "AlgorithmConfig",
    "Chat",
    "Collector",
    "CommandResult",
    "Config",
    "Connection",
    "EngineConfig",
    "Environment",
    "EnvironmentBroken",
    "Grader",
    "Learner",
    "LearnerConfig",
    "LocalLearner",
    "LoraConfig",
    "NativeSampler",
    "Opening",
    "PassResult",
    "Queue",
    "RemoteLearner",
    "RemoteSampler",
    "Row",
    "Run",
    "Sample",
    "Sampler",
    "SamplingParams",
    "Sandbox",
    "SandboxConfig",
    "Sandboxes",
    "Scores",
    "SingleTurn",
    "SqliteQueue",
    "Step",
    "Submission",
    "Task",
    "ToolEnvironment",
    "ToolError",
    "ToolLimits",
    "Trajectory",
    "TransferQueue",
    "TreadleError",
    "Turn",
    "VllmConfig",
    "VllmSampler",
    "Weights",
    "Workspace",
    "dispatch",
    "evaluate",
    "export",
    "load_config",
    "load_model",
    "load_tasks",
    "read_rows",
    "submit",
    "train",
]  # fmt: skip
