"""The config of a run."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from treadle.algorithms.config import AlgorithmConfig
from treadle.chat import ChatConfig
from treadle.config.cluster import ClusterConfig
from treadle.config.keys import keys_with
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
from treadle.types.settings import PathTo, Role, Settings


class EvalConfig(Settings):
    """How the sets in `data.eval` are scored. They always are before the first step and after the last."""

    every: int = Field(10, ge=0)
    """Steps between evaluations. 0 evaluates only at the start and the end."""
    reward: Annotated[RewardConfig | None, PathTo.CODE] = None
    """The default is the training reward."""
    samples: Annotated[int, Role.GRADING] = Field(1, ge=1)
    """Answers for each prompt. Above 1, pass@k is reported too."""
    temperature: Annotated[float | None, Role.GRADING] = Field(None, ge=0)
    """The default is 0 for one sample, and the training temperature for several."""
    top_k: Annotated[int, Role.GRADING] = Field(0, ge=0)
    """Sample from the k likeliest tokens. 0 keeps them all."""
    top_p: Annotated[float, Role.GRADING] = Field(1.0, gt=0, le=1)
    """Sample from the likeliest tokens that together have this probability."""
    max_tokens: Annotated[int | None, Role.GRADING] = Field(None, ge=1)
    """The default is `rollout.max_tokens`."""
    pass_reward: Annotated[float, Role.GRADING] = 1.0
    """The reward from which an answer counts as a pass."""


class WarmupConfig(Settings):
    """Supervised steps before the first step of RL, to show the model a format. They are a run of their own."""

    data: Annotated[str | None, Role.MAY_CHANGE, PathTo.DATA] = None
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

    model: Annotated[str, Role.WARMUP, PathTo.MODEL] = Field(min_length=1)
    """A Hugging Face hub id, or a folder."""
    reward: Annotated[RewardConfig | None, Role.WARMUP_EVAL, PathTo.CODE] = None
    """`math`, `exact`, `f1`, `regex`, `choice`, `gym`, `file.py:function`, or a weighted table of several. Required,
    unless the run is supervised or has a teacher, or an environment gives the rewards; with an environment, it grades
    the last turn and is added."""
    out: Annotated[str, Role.MAY_CHANGE] = Field("runs/treadle", min_length=1)
    """The run folder. For a config file or a recipe, the default is `runs/<its name>`."""
    steps: Annotated[int, Role.MAY_CHANGE] = Field(100, ge=1)
    """Training steps. The data repeats, reshuffled, as often as it takes."""
    seed: Annotated[int, Role.FIXED, Role.WARMUP] = Field(0, ge=0, lt=2**63)
    """Decides the adapter's start, the order of the data and every sample."""
    deterministic: Annotated[bool, Role.WARMUP] = False
    """Bit-exact mode: runs repeat exactly, and the sampler's log-probs equal the learner's. It is somewhat slower."""
    device: Annotated[str, Role.MAY_CHANGE, Role.WARMUP] = "auto"
    """`cpu`, `mps`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one."""
    dtype: Annotated[Literal["auto", "fastest", "float32", "bfloat16", "float16"], Role.MAY_CHANGE, Role.WARMUP] = (
        "auto"
    )
    """`auto` is bfloat16 on CUDA, float16 on a card that lacks bfloat16, and float32 elsewhere. `fastest` is also
    bfloat16 on a CPU that is quick at it, unless the run is deterministic or uses vLLM or a cluster. Trained weights
    always have float32 masters."""
    quantize: Annotated[Literal["int8", "int4"] | None, Role.WARMUP] = None
    """Round the frozen base as it loads. Sampler and learner share that one copy. It needs LoRA."""
    remote_code: Annotated[bool, Role.MAY_CHANGE, Role.WARMUP] = False
    """Run the Python code that comes with the model. Set it only for a model whose code you trust."""
    server: Annotated[str | None, Role.MAY_CHANGE, Role.WARMUP] = Field(None, pattern="^https?://")
    """The URL of a `treadle serve` to sample and train on. The key is read from `TREADLE_API_KEY`."""
    data: DataConfig
    chat: Annotated[ChatConfig, Role.WARMUP] = ChatConfig()
    environment: Annotated[EnvironmentConfig, Role.WARMUP_EVAL] = EnvironmentConfig()
    sandbox: Annotated[SandboxConfig, Role.WARMUP_EVAL] = SandboxConfig()
    warmup: Annotated[WarmupConfig, Role.FIXED] = WarmupConfig()
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    lora: Annotated[LoraConfig, Role.FIXED, Role.WARMUP] = LoraConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    eval: Annotated[EvalConfig, Role.MAY_CHANGE, Role.WARMUP_EVAL] = EvalConfig()
    checkpoint: Annotated[CheckpointConfig, Role.MAY_CHANGE, Role.WARMUP] = CheckpointConfig()
    tracking: Annotated[TrackingConfig, Role.MAY_CHANGE] = TrackingConfig()
    queue: QueueConfig = QueueConfig()
    engine: Annotated[EngineConfig, Role.MAY_CHANGE, Role.WARMUP] = EngineConfig()
    learner: Annotated[LearnerConfig, Role.WARMUP] = LearnerConfig()
    vllm: Annotated[VllmConfig, Role.MAY_CHANGE, Role.WARMUP] = VllmConfig()
    cluster: Annotated[ClusterConfig | None, Role.MAY_CHANGE, Role.WARMUP] = None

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
        if rollout.adaptive and (reason := self._why_not_adaptive()):
            raise ValueError(f"rollout.adaptive {reason}")
        if rollout.max_flat_groups and not algorithm.dynamic_sampling:
            raise ValueError("rollout.max_flat_groups needs algorithm.dynamic_sampling")
        if algorithm.teacher and rollout.temperature != 1:
            raise ValueError(
                "a teacher scores tokens at temperature 1, so rollout.temperature must be 1. At another, the student "
                "would match the teacher only when it is sampled at that temperature"
            )
        if rollout.sampling().report_kept and (algorithm.teacher or self.vllm.enabled):
            why = "a teacher scores over every token" if algorithm.teacher else "vLLM does not say which tokens it kept"
            raise ValueError(f"{why}, so rollout.top_k and rollout.top_p cannot be set")
        if algorithm.teacher and self.data.eval and not self.grades_evaluations:
            raise ValueError("data.eval needs eval.reward, since this run has no reward")
        return self

    @model_validator(mode="after")
    def _check_server(self) -> Self:
        fields = type(self).model_fields
        check_placement(self)
        if self.cluster and self.queue.source == "local" and self.queue.address:
            raise ValueError("a cluster's trajectories travel by its own TransferQueue. Set cluster.address instead")
        theirs = [
            key
            for key in ("device", "dtype", "quantize", "vllm", "cluster")
            if getattr(self, key) not in (fields[key].default, "fastest")
        ]
        theirs += [key for key in ("engine", "learner") if chosen_keys(getattr(self, key))]
        if self.server and theirs:
            raise ValueError(f"{theirs[0]} is the server's to choose, so it cannot be set together with server")
        if self.quantize and not self.lora.rank:
            raise ValueError("quantized weights are frozen, so lora.rank must be above 0")
        if self.server and (not self.lora.rank or self.lora.init):
            raise ValueError("a server trains only new LoRA adapters, so lora.rank must be above 0 and lora.init unset")
        return self

    def _why_not_adaptive(self) -> str | None:
        if self.group_size < 4:
            return "starts with a part of each group, so rollout.group_size must be 4 or more"
        if self.queue.source == "outside":
            return "cannot tell outside producers what to sample"
        if self.algorithm.teacher or self.algorithm.advantage in ("gae", "reinforce++"):
            return "avoids groups whose rewards are equal, and this algorithm learns from those too"
        return None

    def _unused_in_sft(self) -> Iterator[str]:
        for key in keys_with(type(self), Role.RL_ONLY, *([] if self.grades_evaluations else [Role.GRADING])):
            section, name = key.split(".")
            settings = getattr(self, section)
            if getattr(settings, name) != type(settings).model_fields[name].get_default(call_default_factory=True):
                yield key
        if self.reward is not None and not self.data.eval:
            yield "reward without data.eval"
        if self.environment.kind not in (None, "tools") and not self.data.eval:
            yield f"environment.{self.environment.kind} without data.eval"
        if self.warmup.data:
            yield "warmup.data"
