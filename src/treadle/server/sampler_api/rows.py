"""The row that a sample hands out, and that training takes back."""

import base64
from functools import cached_property
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from treadle.chat.images import image_bytes
from treadle.chat_api.prompts import TokenIds
from treadle.chat_api.refusals import Refusal
from treadle.chat_api.shapes import StrictShape
from treadle.engine.truncation import truncates
from treadle.types import Allowed, Row, Sample, SamplingParams
from treadle.types.allowed import LARGEST_VOCABULARY
from treadle.types.sampling import MOST_KEPT

NOT_KEPT = "unknown"
"""In place of the kept tokens of a sample that top-k or top-p cut, if they were not recorded."""


class SampledRow(StrictShape):
    tokens: TokenIds
    """The prompt, then the answer."""
    logprobs: list[float] = Field(min_length=1)
    """The sampler's, for the answer: so many of the last tokens are trained on."""
    temperature: float = Field(1.0, gt=0)
    routes: list[list[TokenIds]] | None = None
    """The experts to replay, if the model has any."""
    images: tuple[str, ...] = ()
    """The prompt's images, as data URLs."""
    allowed: str | None = None
    """Under a constraint, the set that each token was drawn from, encoded. Forced tokens are not trained on."""
    kept: str | None = None
    """With `top_k` or `top_p`, the tokens that they kept at each position, encoded."""

    @model_validator(mode="after")
    def _has_prompt(self) -> Self:
        if len(self.logprobs) >= len(self.tokens):
            raise ValueError("tokens must hold a prompt, and then one token for each of logprobs")
        return self

    @cached_property
    def sets(self) -> Allowed | None:
        if self.allowed is None:
            return None
        try:
            sets = Allowed.from_bytes(base64.b64decode(self.allowed, validate=True))
        except ValueError as error:
            raise Refusal(f"A row's `allowed` must be as a sample gave it: {error}.") from error
        if fault := sets.fault(self.tokens, LARGEST_VOCABULARY):
            raise Refusal(f"A row cannot be scored: {fault}.")
        return sets

    @cached_property
    def mask(self) -> np.ndarray:
        """True at the tokens to train on."""
        mask = np.arange(len(self.tokens)) >= len(self.tokens) - len(self.logprobs)
        if self.sets:
            mask[self.sets.forced()] = False
        return mask

    def kept_pairs(self) -> np.ndarray | None:
        if self.kept == NOT_KEPT:
            raise Refusal(
                "A row was sampled with top_k or top_p, and the tokens that they kept were not recorded, so it cannot "
                f"be trained on. That takes Treadle's own sampler, a top_k of at most {MOST_KEPT}, and a request whose "
                "num_samples x max_tokens x top_k x 8 bytes fit in limits.queue_mb."
            )
        if self.kept is None:
            return None
        try:
            return np.frombuffer(base64.b64decode(self.kept, validate=True), "<i4").reshape(-1, 2).astype(np.int32)
        except ValueError as error:
            raise Refusal(f"A row's `kept` must be as a sample gave it: {error}.") from error

    def for_learner(self, advantage: float, weight: float) -> Row:
        mask = self.mask
        logprobs = np.pad(self.logprobs, (len(self.tokens) - len(self.logprobs), 0))
        inputs = {"sampler_logprobs": logprobs, "advantages": mask * advantage, "weights": mask * weight}
        try:
            routes = None if self.routes is None else np.array(self.routes)
        except ValueError as error:
            raise Refusal("A row's routes must be shaped [tokens - 1, layers, top_k].") from error
        return Row(
            tokens=np.array(self.tokens),
            mask=mask,
            temperature=self.temperature,
            inputs=inputs,
            routes=routes,
            images=tuple(map(image_bytes, self.images)),
            allowed=self.sets,
            kept=self.kept_pairs(),
        )


def sampled_row(prompt: list[int], sample: Sample, params: SamplingParams) -> dict[str, Any]:
    """The fields of a SampledRow. A greedy sample's log-probs are at temperature 1."""
    row = {"tokens": prompt + sample.tokens, "logprobs": sample.logprobs, "temperature": params.temperature or 1.0}
    if sample.kept is not None:
        row["kept"] = base64.b64encode(sample.kept.astype("<i4").tobytes()).decode()
    elif truncates(params) and not params.report_kept:
        row["kept"] = NOT_KEPT
    if sample.allowed is not None:
        row["allowed"] = base64.b64encode(sample.allowed.to_bytes()).decode()
    return row if sample.routes is None else row | {"routes": sample.routes.tolist()}
