"""What a process needs to know to load the model and sample it, whether for a run or for a server."""

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

from treadle.chat import Chat, ChatConfig
from treadle.cluster.config import ClusterConfig
from treadle.engine.config import EngineConfig
from treadle.learner.config import LearnerConfig
from treadle.remote.vllm.config import VllmConfig

if TYPE_CHECKING:
    from treadle.learner.activations import PassLimits
    from treadle.model.loading import Model
    from treadle.types.protocols import SharedSampler

# Stored configs spell out every key, so those of release 0.1 have these where nothing was chosen.
ONCE_DEFAULT = {("prefill_tokens", 1024), ("recompute", False)}


@dataclass(frozen=True, kw_only=True)
class Setup:
    model: str
    device: str = "auto"
    dtype: str = "auto"
    remote_code: bool = False
    deterministic: bool = False
    lends: bool = False
    """Whether the sampler's memory is released before each training pass."""
    pass_limits: "PassLimits | None" = None
    in_place: bool = False
    """Whether the loaded weights themselves are trained."""
    chat: ChatConfig = ChatConfig()  # noqa: RUF009 (settings are immutable)
    engine: EngineConfig = EngineConfig()  # noqa: RUF009
    learner: LearnerConfig = LearnerConfig()  # noqa: RUF009
    vllm: VllmConfig = VllmConfig()  # noqa: RUF009
    cluster: ClusterConfig | None = None
    lora_rank: int
    """The largest rank that a sampler will be sent. 0 means all weights."""

    @classmethod
    def of(cls, config: Any, lora_rank: int, lends: bool = False) -> Self:
        names = [field.name for field in fields(cls) if field.name != "lora_rank" and hasattr(config, field.name)]
        return cls(lora_rank=lora_rank, lends=lends, **{name: getattr(config, name) for name in names})

    def open_chat(self) -> Chat:
        return Chat(self.model, self.chat, remote_code=self.remote_code)

    def load_model(self, chat: Chat) -> "Model":
        from treadle.model.loading import load_model

        return load_model(chat, device=self.device, dtype=self.dtype, deterministic=self.deterministic)

    def start_sampler(self, chat: Chat, model: "Model | None" = None, time_slice: float = 0.0) -> "SharedSampler":
        """The native sampler shares `model`, if one is given."""
        from treadle.engine.native import NativeSampler

        if self.vllm.enabled:
            from treadle.remote.vllm import VllmSampler

            return VllmSampler(
                chat, self.vllm, lora_rank=self.lora_rank, dtype=self.dtype, deterministic=self.deterministic
            )
        return NativeSampler(model or self.load_model(chat), self.engine, time_slice=time_slice, lends=self.lends)


def chosen_keys(section: EngineConfig | LearnerConfig) -> set[str]:
    """The keys that are not at their default."""
    return {key for key, value in section.model_dump(exclude_defaults=True).items() if (key, value) not in ONCE_DEFAULT}


def check_placement(config: Any) -> None:
    """Raises ValueError for settings of a run or a server that contradict each other."""
    cluster, vllm = config.cluster, config.vllm
    if vllm.enabled and chosen_keys(config.engine) - {"max_sequences"}:
        raise ValueError("[engine] sets up the native sampler, and this run samples with vLLM. Use vllm.options")
    if cluster and config.device not in ("auto", "cpu", "cuda"):
        raise ValueError("Ray chooses each worker's GPU, so device must be auto, cpu or cuda")
    if cluster and vllm.devices:
        raise ValueError("Ray chooses each worker's GPU, so vllm.devices cannot be set")
    if cluster and vllm.urls and (cluster.samplers > 1 or cluster.share_gpus):
        raise ValueError("the servers in vllm.urls are the replicas, so cluster.samplers and share_gpus cannot be set")
    if cluster and cluster.share_gpus and cluster.samplers * vllm.tensor_parallel > cluster.learners:
        needed = cluster.samplers * vllm.tensor_parallel
        raise ValueError(f"the samplers need {needed} GPUs, and cluster.learners has only {cluster.learners} to share")
