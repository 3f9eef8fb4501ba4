"""The interfaces of a sampler, a learner and a queue. Each has a contract suite that all implementations pass."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from treadle.types.sampling import DEFAULT_ADAPTER, OnToken, Sample, SamplingParams
from treadle.types.training import AdamStep, Loss, PassResult, Row, Weights
from treadle.types.trajectory import Trajectory

if TYPE_CHECKING:
    from torch import Tensor

    from treadle.chat import Chat
    from treadle.model.config import LoraConfig


class Sampler(Protocol):
    """Token ids in; token ids and log-probs out."""

    @property
    def chat(self) -> Chat:
        """The model's tokenizer, chat template and limits."""

    async def sample(self, prompt: Sequence[int], params: SamplingParams) -> list[Sample]:
        """Draws `params.n` continuations. Cancelling the call ends their work."""

    def update_weights(self, weights: Weights) -> None:
        """Gives the sampler new weights. Nothing cached under older weights serves a new request.

        They take effect from the next token of every request, or for an adapter on vLLM from the next request.
        """

    def version(self, adapter: str = DEFAULT_ADAPTER) -> int:
        """The version of the latest weights, or 0 before any."""

    def release_memory(self) -> None:
        """Frees the cache's memory, as vLLM's `sleep` does, if no request is live. The next request takes it back."""

    def close(self) -> None: ...


class ProvableSampler(Sampler, Protocol):
    """What a run needs besides, to prove that its weights have arrived."""

    def weight_excerpts(self, adapter: str = DEFAULT_ADAPTER) -> list[dict[str, Tensor]]:
        """For each replica, `read_excerpts` of the weights that it samples with."""


class SharedSampler(ProvableSampler, Protocol):
    """What a server needs besides."""

    async def sample(
        self, prompt: Sequence[int], params: SamplingParams, *, on_token: OnToken | None = None, scope: str = ""
    ) -> list[Sample]:
        """Cached prefixes are shared only within a `scope`."""

    def remove_adapter(self, name: str) -> None: ...


class Learner(Protocol):
    """Holds trainable adapters, each with its own optimizer."""

    def add_adapter(self, name: str, lora: LoraConfig, *, seed: int = 0, value_head: bool = False) -> None: ...

    def forward(self, rows: Sequence[Row], *, adapter: str | None = DEFAULT_ADAPTER) -> PassResult:
        """Scores rows without a gradient. With no adapter, it is the model as loaded that scores them."""

    def forward_backward(self, rows: Sequence[Row], loss: Loss, *, adapter: str = DEFAULT_ADAPTER) -> PassResult:
        """Adds the gradient of `loss` to those gathered since the last update."""

    def optim_step(self, step: AdamStep, *, adapter: str = DEFAULT_ADAPTER) -> float:
        """Applies and clears the gradient. Returns its norm before clipping."""

    def publish(self, version: int | None = None, *, adapter: str = DEFAULT_ADAPTER) -> Weights:
        """The current weights, for a sampler. The version defaults to the number of updates."""

    def save(self, folder: str | Path, *, adapter: str = DEFAULT_ADAPTER) -> None: ...

    def load(self, folder: str | Path, *, adapter: str = DEFAULT_ADAPTER, optimizer: bool = True) -> None: ...


class SharedLearner(Learner, Protocol):
    """What a server needs besides."""

    def remove_adapter(self, name: str) -> None: ...


class Queue(Protocol):
    """Gathers trajectories into groups, and hands each group out once."""

    def open_group(self, group: str, size: int) -> bool:
        """Announces a group of `size` episodes. While the queue is full it opens nothing, and returns False."""

    def put(self, trajectories: Sequence[Trajectory]) -> int:
        """Stores trajectories of opened groups, and returns how many were new. A key that is there stays as it is."""

    def take(self, groups: int, step: int) -> list[list[Trajectory]]:
        """Up to `groups` whole groups, oldest first, which `step` thereby consumes."""

    def ledger(self) -> dict[str, int]:
        """Episodes by fate: `started`, `trained`, `pending` and a `dropped/<reason>` for each reason."""

    def close(self) -> None: ...
