"""Settings of rollouts."""

from typing import Any

from pydantic import Field, model_validator

from treadle.settings import Settings
from treadle.types import SamplingParams


class EnvironmentConfig(Settings):
    """An environment of your own, in place of one answer to each prompt."""

    use: str | None = None
    """`file.py:name` of a class or function that takes a task and gives an environment."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for it."""


class RolloutConfig(Settings):
    """How answers are sampled for training."""

    prompts: int = Field(8, ge=1)
    """Groups in each step."""
    group_size: int = Field(8, ge=1)
    """Episodes for each prompt."""
    max_tokens: int = Field(256, ge=1)
    """The most tokens that the model may write in one turn."""
    temperature: float = Field(1.0, gt=0)
    """Used by the sampler and the learner alike."""
    max_staleness: int = Field(0, ge=0)
    """How many updates old the weights behind a trained token may be. Above 0, sampling overlaps training."""
    max_flat_groups: int | None = Field(None, ge=1)
    """With `algorithm.dynamic_sampling`, the run ends when one step has dropped this many groups. The default is 16
    times `prompts`, and at least 64."""
    max_turns: int = Field(32, ge=1)
    """The most turns of the model in one episode."""
    concurrency: int = Field(1024, ge=1)
    """The most episodes that one producer plays at once."""
    retries: int = Field(2, ge=0)
    """How often to repeat a call to the sampler that failed for a reason that may pass."""
    stop: tuple[str, ...] = ()
    """Strings that end a turn, besides the model's stop tokens."""
    max_prompt_tokens: int | None = Field(None, ge=1)
    """The longest prompt, counted after the chat template. The default is what the context leaves for it."""
    skip_long_prompts: bool = False
    """Leave out and count training rows whose prompt is too long, instead of stopping."""
    timeout: float = Field(600, gt=0)
    """Seconds for each call to an environment. An episode that exceeds it fails, and the step goes on."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_truncation(cls, values: Any) -> Any:
        if isinstance(values, dict) and (asked := {"top_k", "top_p", "min_p"} & values.keys()):
            raise ValueError(
                f"{min(asked)} cannot be used in training, because the learner would score tokens under another "
                "distribution than they were drawn from. Lower the temperature instead"
            )
        return values

    def sampling(self) -> SamplingParams:
        return SamplingParams(max_tokens=self.max_tokens, temperature=self.temperature, stop=self.stop)
