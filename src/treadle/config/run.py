"""The config of a run."""

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from treadle.algorithms.config import AlgorithmConfig
from treadle.chat import ChatConfig
from treadle.config.cluster import ClusterConfig
from treadle.config.placing import check_placement, chosen_keys
from treadle.data import DataConfig
from treadle.engine.config import EngineConfig
from treadle.learner.config import LearnerConfig, OptimizerConfig
from treadle.model.config import LoraConfig
from treadle.queue.config import QueueConfig
from treadle.remote.vllm.config import VllmConfig
from treadle.rewards import RewardConfig
from treadle.rollout.config import EnvironmentConfig, RolloutConfig
from treadle.rollout.sandbox.config import SandboxConfig
from treadle.types.settings import Settings

# Keys, and sections with their dot, that supervised training has no use for; and those that only a graded set uses.
UNUSED_IN_SFT = (
    "rollout.group_size", "rollout.temperature", "rollout.max_staleness", "queue.source", "queue.backend",
    "queue.capacity", "queue.deadline",
)  # fmt: skip
ONLY_FOR_GRADING = (
    "rollout.max_tokens", "rollout.stop", "rollout.concurrency", "rollout.retries", "rollout.timeout", "eval.samples",
    "eval.temperature", "eval.top_k", "eval.top_p", "eval.max_tokens", "eval.pass_reward",
    "rollout.max_turns", "rollout.max_episode_tokens", "rollout.episode_timeout",
)  # fmt: skip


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


class WarmupConfig(Settings):
    """Supervised steps before the first step of RL, to show the model a format. They are a run of their own."""

    data: str | None = None
    """Rows with the replies to learn, written like `data.train`. Without it there is no warm-up."""
    steps: int = Field(20, ge=1)
    """Supervised steps."""
    rows: int = Field(8, ge=1)
    """Rows in each of them."""
    lr: float | None = Field(None, ge=0)
    """The default is `optimizer.lr`."""

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        if self.data is None and any(getattr(self, k) != field.default for k, field in type(self).model_fields.items()):
            raise ValueError("it needs warmup.data")
        return self


class CheckpointConfig(Settings):
    """When the run is saved. It always is at its end and on Ctrl-C."""

    every: int = Field(10, ge=1)
    """Steps between checkpoints."""
    keep: int = Field(2, ge=0)
    """How many of the latest checkpoints to keep. 0 keeps them all."""


class TrackingConfig(Settings):
    """Where metrics go, besides `metrics.jsonl`."""

    tensorboard: bool = False
    """Write TensorBoard events to `tensorboard/` in the run folder. It needs the `tensorboard` extra."""
    wandb: str | None = Field(None, min_length=1, max_length=128)
    """The Weights & Biases project to send the metrics and the config to. It needs the `wandb` extra."""

    @field_validator("wandb")
    @classmethod
    def _check_project(cls, project: str | None) -> str | None:
        if set(project or "") & set("/\\#?%:"):
            raise ValueError("a project's name has none of / \\ # ? % and :. Put a team's name in WANDB_ENTITY")
        return project


class Config(Settings):
    """Everything that `treadle train` needs."""

    model: str = Field(min_length=1)
    """A Hugging Face hub id, or a folder."""
    reward: RewardConfig | None = None
    """`math`, `exact`, `f1`, `regex`, `choice`, `gym`, `file.py:function`, or a weighted table of several. Required,
    unless the run is supervised or has a teacher, or an environment gives the rewards; with an environment, it grades
    the last turn and is added."""
    out: str = Field("runs/treadle", min_length=1)
    """The run folder. For a config file or a recipe, the default is `runs/<its name>`."""
    steps: int = Field(100, ge=1)
    """Training steps. The data repeats, reshuffled, as often as it takes."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Decides the adapter's start, the order of the data and every sample."""
    deterministic: bool = False
    """Bit-exact mode: runs repeat exactly, and the sampler's log-probs equal the learner's. It is somewhat slower."""
    device: str = "auto"
    """`cpu`, `mps`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is bfloat16 on CUDA, float16 on a card that lacks bfloat16, and float32 elsewhere. Trained weights always
    have float32 masters."""
    remote_code: bool = False
    """Run the Python code that comes with the model. Set it only for a model whose code you trust."""
    server: str | None = Field(None, pattern="^https?://")
    """The URL of a `treadle serve` to sample and train on. The key is read from `TREADLE_API_KEY`."""
    data: DataConfig
    chat: ChatConfig = ChatConfig()
    environment: EnvironmentConfig = EnvironmentConfig()
    sandbox: SandboxConfig = SandboxConfig()
    warmup: WarmupConfig = WarmupConfig()
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    lora: LoraConfig = LoraConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    tracking: TrackingConfig = TrackingConfig()
    queue: QueueConfig = QueueConfig()
    engine: EngineConfig = EngineConfig()
    learner: LearnerConfig = LearnerConfig()
    vllm: VllmConfig = VllmConfig()
    cluster: ClusterConfig | None = None

    @property
    def group_size(self) -> int:
        """Episodes in a group. A supervised row is a group of one."""
        return 1 if self.algorithm.supervised else self.rollout.group_size

    @property
    def grades_evaluations(self) -> bool:
        return self.eval.reward is not None or self.reward is not None or self.environment.kind not in (None, "tools")

    @model_validator(mode="after")
    def _check_reward(self) -> Self:
        algorithm = self.algorithm
        if self.reward is None and self.environment.kind in (None, "tools"):
            if not (algorithm.supervised or algorithm.teacher):
                raise ValueError('reward is required, as in reward = "math"')
            if algorithm.dynamic_sampling:
                raise ValueError("algorithm.dynamic_sampling needs a reward, or every group would be flat")
        return self

    @model_validator(mode="after")
    def _check_algorithm(self) -> Self:
        algorithm, rollout = self.algorithm, self.rollout
        if algorithm.supervised and (unused := list(self._unused_in_sft())):
            raise ValueError(f"supervised training samples no episodes, so it has no use for {', '.join(unused)}")
        algorithm.check_run(
            group_size=self.group_size,
            prompts=rollout.prompts,
            max_tokens=rollout.max_tokens,
            max_staleness=rollout.max_staleness,
        )
        if rollout.max_flat_groups and not algorithm.dynamic_sampling:
            raise ValueError("rollout.max_flat_groups needs algorithm.dynamic_sampling")
        if algorithm.teacher and rollout.temperature != 1:
            raise ValueError(
                "a teacher scores tokens at temperature 1, so rollout.temperature must be 1. At another, the student "
                "would match the teacher only when it is sampled at that temperature"
            )
        if algorithm.teacher and self.data.eval and not self.grades_evaluations:
            raise ValueError("data.eval needs eval.reward, since this run has no reward")
        return self

    @model_validator(mode="after")
    def _check_server(self) -> Self:
        fields = type(self).model_fields
        check_placement(self)
        if self.cluster and self.queue.source == "local" and self.queue.address:
            raise ValueError("a cluster's trajectories travel by its own TransferQueue. Set cluster.address instead")
        theirs = [key for key in ("device", "dtype", "vllm", "cluster") if getattr(self, key) != fields[key].default]
        theirs += [key for key in ("engine", "learner") if chosen_keys(getattr(self, key))]
        if self.server and theirs:
            raise ValueError(f"{theirs[0]} is the server's to choose, so it cannot be set together with server")
        if self.server and (not self.lora.rank or self.lora.init):
            raise ValueError("a server trains only new LoRA adapters, so lora.rank must be above 0 and lora.init unset")
        return self

    def _unused_in_sft(self) -> Iterator[str]:
        unused = UNUSED_IN_SFT + (() if self.grades_evaluations else ONLY_FOR_GRADING)
        for name in ("rollout", "queue", "eval"):
            section = getattr(self, name)
            for key, field in type(section).model_fields.items():
                changed = getattr(section, key) != field.get_default(call_default_factory=True)
                if changed and f"{name}.{key}".startswith(unused):
                    yield f"{name}.{key}"
        if self.reward is not None and not self.data.eval:
            yield "reward without data.eval"
        if self.environment.kind not in (None, "tools") and not self.data.eval:
            yield f"environment.{self.environment.kind} without data.eval"
        if self.warmup.data:
            yield "warmup.data"
