"""A request, and the state of each sequence that it asks for."""

from __future__ import annotations

import hashlib
import math
import secrets
from collections.abc import Sequence as Ids
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Literal

import numpy as np

from treadle.chat import Chat
from treadle.chat.grammars import Constraint
from treadle.engine.cache.pages import PAGE_TOKENS, CacheKey, Page, slots_of
from treadle.types import Sample, SamplingParams, derive_seed
from treadle.types.sampling import OnToken, TopLogprobs


class Request:
    def __init__(
        self, prompt: Ids[int], params: SamplingParams, chat: Chat, on_token: OnToken | None = None, scope: str = ""
    ) -> None:
        self.on_token, self.scope = on_token, scope
        self.image_positions = chat.locate_images(prompt, params.images)
        self.prompt_top_logprobs: list[TopLogprobs] = [[]]
        self.prompt, self.params, self.chat = list(prompt), params, chat
        self.keys = list(prompt) if params.images else self.prompt
        """The prompt as the cache knows it: an image's placeholders have an id that is that image's alone."""
        for image, places in zip(params.images, self.image_positions, strict=True):
            key = -1 - int.from_bytes(hashlib.sha256(image).digest()[:8]) // 2
            for at in places:
                self.keys[at] = key
        self.stop_ids = frozenset(chat.stop_ids if params.stop_ids is None else params.stop_ids)
        self.constraint = Constraint.of(chat, params.grammar, self.stop_ids) if params.grammar else None
        self.max_length = min(len(prompt) + params.max_tokens, chat.context)
        self.prompt_logprobs = [math.nan] if params.prompt_logprobs else None
        self.future: Future[list[Sample]] = Future()
        self._samples: dict[int, Sample] = {}

    def sequences(self) -> list[Sequence]:
        seed = secrets.randbits(63) if self.params.seed is None else self.params.seed
        return [Sequence(self, i, derive_seed(seed, self.params.first_index + i)) for i in range(self.params.n)]

    def deliver(self, index: int, sample: Sample) -> None:
        self._samples[index] = sample
        if len(self._samples) == self.params.n:
            with suppress(InvalidStateError):  # The caller may cancel at any moment.
                self.future.set_result([self._samples[i] for i in range(self.params.n)])

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


class Sequence:
    def __init__(self, request: Request, index: int, stream: int) -> None:
        self.request, self.index, self.stream = request, index, stream
        self.params = request.params
        self.tokens = list(request.prompt)
        self.logprobs: list[float] = []
        self.versions: list[int] = []
        self.top_logprobs: list[TopLogprobs] = []
        self.constraint = request.constraint and request.constraint.copy()
        self._kept: dict[int, np.ndarray] = {}
        self.computed = 0
        """How many tokens have their keys and values in the cache."""
        self.cached_tokens = 0
        self.pages: list[Page] = []
        self.draft: list[int] = []
        """Guesses at its next tokens, while a step checks them."""
        self.long = False
        self.state: int | None = None
        """The slot of its recurrent state."""
        self.state_is_ahead = False
        """Whether that has taken in tokens that were thrown away."""
        self.stops: list[int] = []
        """The lengths, still to come, at which it leaves a snapshot of that state."""
        self._slots: np.ndarray | None = None
        self.forget_routes()

    def forget_routes(self) -> None:
        given = self.params.prompt_routes
        self.routes: list[np.ndarray] = [] if given is None else list(given)
        """The experts of each token so far. A token that is computed again uses the same ones."""

    @property
    def cache_key(self) -> CacheKey:
        return self.params.adapter, self.request.scope, self.long

    def keys(self, start: int, stop: int) -> list[int]:
        own = self.request.keys[start:stop]
        return own + self.tokens[start + len(own) : stop]

    @property
    def slots(self) -> np.ndarray:
        if self._slots is None or len(self._slots) != len(self.pages) * PAGE_TOKENS:
            self._slots = slots_of(self.pages)
        return self._slots

    def hold(self, pages: list[Page]) -> None:
        """Starts again from these pages, which are whole."""
        self.pages, self.computed, self._slots = pages, len(pages) * PAGE_TOKENS, None

    @property
    def scores_prompt(self) -> bool:
        """Whether this sequence still owes its request some prompt log-probs."""
        scored = self.request.prompt_logprobs
        return self.index == 0 and scored is not None and len(scored) < len(self.request.prompt)

    def reusable_tokens(self) -> list[int]:
        """The prefix that may come from the cache: all but the tokens whose logits are needed."""
        scored = self.request.prompt_logprobs
        return self.keys(0, len(scored if scored and self.scores_prompt else self.tokens) - 1)

    def keep(self, tokens: np.ndarray) -> None:
        """Records which tokens its next one is drawn from."""
        self._kept[len(self.tokens)] = np.stack([np.full_like(tokens, len(self.tokens)), tokens], 1).astype(np.int32)

    def append(self, token: int, logprob: float, version: int) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.versions.append(version)
        if self.request.on_token:
            self.request.on_token(self.index, token, logprob, self.top_logprobs[-1] if self.top_logprobs else [])

    def extend(self, tokens: list[int], logprobs: list[float], version: int) -> None:
        """Appends up to the first stop id, for a request that neither streams nor has stop strings."""
        count = min(
            (tokens.index(stop) + 1 for stop in self.request.stop_ids.intersection(tokens)), default=len(tokens)
        )
        self.tokens += tokens[:count]
        self.logprobs += logprobs[:count]
        self.versions += [version] * count

    def finish_reason(self) -> Literal["stop", "length"] | None:
        if self.logprobs and (self.tokens[-1] in self.request.stop_ids or self._wrote_stop_string()):
            return "stop"
        return "length" if len(self.tokens) >= self.request.max_length else None

    def to_sample(self, finish: Literal["stop", "length"]) -> Sample:
        return Sample(
            tokens=self.tokens[len(self.request.prompt) :],
            logprobs=self.logprobs,
            versions=self.versions,
            finish=finish,
            prompt_logprobs=self.request.prompt_logprobs,
            top_logprobs=self.top_logprobs if self.params.top_logprobs else None,
            prompt_top_logprobs=self.request.prompt_top_logprobs if self.params.prompt_top_logprobs else None,
            routes=self._final_routes(),
            cached_tokens=self.cached_tokens,
            kept=np.concatenate([*self._kept.values()]) if self._kept else None,
        )

    def _final_routes(self) -> np.ndarray | None:
        routing = self.request.chat.routing
        return np.array(self.routes, routing.dtype)[: len(self.tokens) - 1] if routing and self.routes else None

    def _wrote_stop_string(self) -> bool:
        if not self.params.stop:
            return False
        # A token is at least a byte. One more keeps a leading space that some tokenizers would strip.
        reach = min(max(len(stop.encode()) for stop in self.params.stop) + 1, len(self.logprobs))
        tail = self.request.chat.decode(self.tokens[-reach:])
        return any(stop in tail for stop in self.params.stop)
