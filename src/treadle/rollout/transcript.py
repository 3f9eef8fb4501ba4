"""An episode's tokens as they grow. Sampled ids are appended as they are, never decoded and encoded again."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.types import UNSAMPLED, Allowed, Routing, Sample, Trajectory, Turn


class Transcript:
    """The tokens of one row, with a log-prob and a policy version for each."""

    def __init__(self, routing: Routing | None) -> None:
        self._routing = routing
        self.tokens: list[int] = []
        self.turns: list[Turn] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []
        self.routes: np.ndarray | None = None
        self.images: tuple[bytes, ...] = ()
        self._seen: tuple[bytes, ...] = ()
        self._kept: list[np.ndarray] = []
        self._allowed: list[Allowed] = []

    def observe(self, tokens: Sequence[int], images: Sequence[bytes] = ()) -> None:
        self.images += tuple(images)
        self.tokens += tokens
        self._logprobs += [0.0] * len(tokens)
        self._versions += [UNSAMPLED] * len(tokens)

    def act(self, sample: Sample) -> None:
        self.turns.append(Turn(len(self.tokens), len(self.tokens) + len(sample.tokens)))
        self.tokens += sample.tokens
        self._logprobs += sample.logprobs
        self._versions += sample.versions
        if sample.kept is not None:
            self._kept.append(sample.kept)
        if sample.allowed is not None:
            self._allowed.append(sample.allowed)
        self.routes = sample.routes
        self._seen = self.images

    def reward_last_turn(self, reward: float | None) -> None:
        self.turns[-1] = Turn(self.turns[-1].start, self.turns[-1].end, reward)

    def answer_tokens(self) -> list[int]:
        """Everything from the model's first token to its last."""
        return self.tokens[self.turns[0].start : self.turns[-1].end] if self.turns else []

    def trajectory(self, **fields: Any) -> Trajectory:
        end = self.turns[-1].end if self.turns else len(self.tokens)
        versions = np.array(self._versions[:end], np.int32)
        # An episode that never sampled gets filler, so that every trajectory of a model has routes of one shape.
        routes = self._routing.filler(end) if self._routing and not self.turns else self.routes
        mask = (versions != UNSAMPLED) & (fields["status"] != "failed")
        allowed = Allowed.joined(self._allowed) if self._allowed else None
        if allowed:
            mask[allowed.forced()] = False
        return Trajectory(
            tokens=np.array(self.tokens[:end]),
            mask=mask,
            logprobs=np.array(self._logprobs[:end]),
            versions=versions,
            turns=tuple(self.turns),
            routes=routes,
            kept=np.concatenate(self._kept) if self._kept else None,
            allowed=allowed,
            images=self._seen if self.turns else self.images,
            **fields,
        )
