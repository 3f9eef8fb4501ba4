"""The config of a run."""

from typing import Literal, Self

from pydantic import Field, model_validator

from treadle.algorithms.config import AlgorithmConfig
from treadle.chat import ChatConfig
from treadle.data import DataConfig
from treadle.engine.config import EngineConfig
from treadle.learner.config import LearnerConfig, OptimizerConfig
from treadle.model.config import LoraConfig
from treadle.queue.config import QueueConfig
from treadle.rewards import RewardConfig
from treadle.rollout.config import EnvironmentConfig, RolloutConfig
from treadle.settings import Settings


class EvalConfig(Settings):
    """How the sets in `data.eval` are scored. They always are before the first step and after the last."""

    every: int = Field(10, ge=0)
    """Steps between evaluations. 0 evaluates only at the start and the end."""
    reward: RewardConfig | None = None
    """The default is the training reward."""
    samples: int = Field(1, ge=1)
    """Answers for each prompt. Above 1, pass@k is reported too."""
    temperature: float | None = Field(None, ge=0)
    """The default is 0 for one sample, and the training temperature for several."""
    top_k: int = Field(0, ge=0)
    """Sample from the k likeliest tokens. 0 keeps them all."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that together have this probability."""
    max_tokens: int | None = Field(None, ge=1)
    """The default is `rollout.max_tokens`."""
    pass_reward: float = 1.0
    """The reward from which an answer counts as a pass."""


class CheckpointConfig(Settings):
    """When the run is saved. It always is at its end and on Ctrl-C."""

    every: int = Field(10, ge=1)
    """Steps between checkpoints."""
    keep: int = Field(2, ge=0)
    """How many of the latest checkpoints to keep. 0 keeps them all."""


class Config(Settings):
    """Everything that `treadle train` needs."""

    model: str = Field(min_length=1)
    """A Hugging Face hub id, or a folder."""
    reward: RewardConfig | None = None
    """`math`, `exact`, `f1`, `regex`, `choice`, `file.py:function`, or a weighted table of several. Required,
    unless an environment gives the rewards; with both, it grades the last turn and is added."""
    out: str = Field("runs/treadle", min_length=1)
    """The run folder. For a config file or a recipe, the default is `runs/<its name>`."""
    steps: int = Field(100, ge=1)
    """Training steps. The data repeats, reshuffled, as often as it takes."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Decides the adapter's start, the order of the data and every sample."""
    device: str = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is float32 on a CPU and bfloat16 on CUDA. Trained weights always have float32 masters."""
    data: DataConfig
    chat: ChatConfig = ChatConfig()
    environment: EnvironmentConfig = EnvironmentConfig()
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    lora: LoraConfig = LoraConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    queue: QueueConfig = QueueConfig()
    engine: EngineConfig = EngineConfig()
    learner: LearnerConfig = LearnerConfig()

    @model_validator(mode="after")
    def _check_reward(self) -> Self:
        if self.reward is None and self.environment.use is None:
            raise ValueError('reward is required, as in reward = "math"')
        if self.environment.options and self.environment.use is None:
            raise ValueError("environment.options needs environment.use")
        return self
