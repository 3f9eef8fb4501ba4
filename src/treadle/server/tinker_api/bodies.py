"""The JSON that the SDK sends."""

from typing import Annotated, Any, Literal

from pydantic import Base64Bytes, ConfigDict, Field

from treadle.chat_api.refusals import Refusal
from treadle.chat_api.shapes import Shape


class TinkerBody(Shape):
    model_config = ConfigDict(extra="allow", protected_namespaces=())

    type: str | None = None

    def refuse_unsupported(self) -> None:
        """A field that is not declared here may be sent, as a newer SDK would, but it may not be switched on."""
        if asked := [name for name, value in (self.model_extra or {}).items() if value]:
            raise Refusal(f"This server does not support {', '.join(asked)}.")
        for name, value in self:
            if isinstance(value, TinkerBody):
                value.refuse_unsupported()
            elif name.startswith("optimizer_") and value and value.get("type") != "adamw":
                raise Refusal(f"This server does not support the optimizer {value.get('type')!r}, only 'adamw'.")


class CreateSession(TinkerBody):
    sdk_version: str = ""
    tags: list[str] = Field([])
    display_name: str | None = None
    user_metadata: dict[str, Any] | None = None


class Lora(TinkerBody):
    rank: int
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True


class NewModel(TinkerBody):
    session_id: str
    model_seq_id: int
    base_model: str | None = None
    user_metadata: dict[str, Any] | None = None
    optimizer_config: dict[str, Any] | None = None


class CreateModel(NewModel):
    lora_config: Lora


class LoadWeights(NewModel):
    path: str
    optimizer: bool


class Ordered(TinkerBody):
    """A request that is refused for its shape leaves a gap in its model's order, so values are checked later."""

    model_id: str
    seq_id: int


class Adam(TinkerBody):
    model_config = ConfigDict(allow_inf_nan=False)

    learning_rate: float = Field(1e-4, ge=0)
    beta1: float = Field(0.9, ge=0, lt=1)
    beta2: float = Field(0.95, ge=0, lt=1)
    eps: float = Field(1e-12, gt=0)
    weight_decay: float = Field(0.0, ge=0)
    grad_clip_norm: float = Field(0.0, ge=0)


class OptimStep(Ordered):
    adam_params: dict[str, Any] | None = None
    optimizer_params: dict[str, Any] | None = None


class Save(Ordered):
    path: str | None = None
    overwrite: bool = False
    ttl_seconds: int | None = None
    user_metadata: dict[str, str] | None = None


class SaveForSampler(Save):
    sampling_session_seq_id: int | None = None
    kind: Literal["snapshot", "inflight"] = "snapshot"


class CreateSampler(TinkerBody):
    session_id: str
    sampling_session_seq_id: int
    base_model: str | None = None
    model_path: str | None = None


class Chunk(TinkerBody):
    tokens: list[Annotated[int, Field(ge=-(2**63), lt=2**63)]] = Field([])
    data: Base64Bytes = b""
    format: str | None = None
    """Only a hint: an image's own header says what it is."""
    expected_tokens: int | None = None


class ModelInput(TinkerBody):
    chunks: list[Chunk]


class Drawing(TinkerBody):
    max_tokens: int | None = None
    seed: int | None = None
    stop: str | list[str] | list[int] | None = None
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0


class TinkerSampleRequest(TinkerBody):
    sampling_session_id: str
    seq_id: int
    prompt: ModelInput
    sampling_params: Drawing
    num_samples: int = 1
    prompt_logprobs: bool | None = None
    prompt_logprobs_last_n: int | None = Field(None, ge=1)
    topk_prompt_logprobs: int = 0
    topk_sample_logprobs: int = 0
    record_stability_info: bool | None = None
    """Our `stable_reinforce` needs only the datum's own log-probs, so there is nothing to record."""
