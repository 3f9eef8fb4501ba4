"""One row of the model: the answers to a prompt that have drawn the same tokens so far."""

from __future__ import annotations

import copy
from typing import Literal, NamedTuple

import numpy as np

from treadle.chat.matchers import Matcher
from treadle.engine.cache.pages import PAGE_TOKENS, CacheKey, Page, slots_of
from treadle.engine.request import Answer, Request
from treadle.errors import BadGrammar
from treadle.types import Sample
from treadle.types.sampling import TopLogprobs


class Draws(NamedTuple):
    """What was drawn from one row of logits: a token and its log-prob for each of a sequence's `streams`."""

    tokens: list[int]
    logprobs: list[float]


class Sequence:
    """The tokens and cache pages of one row of a batch. It forks when its answers draw different tokens."""

    def __init__(self, request: Request) -> None:
        self.request, self.params = request, request.params
        """The request that began it. It speaks for those that joined, even once it is cancelled."""
        self.answers = request.answers()
        self.tokens = list(request.prompt)
        self.logprobs: list[float] = []
        self.versions: list[int] = []
        """Each new token's policy version. Forced tokens at the start get theirs with the first draw."""
        self.top_logprobs: list[TopLogprobs] = []
        self.matcher = request.matcher and request.matcher.copy()
        self._kept: list[np.ndarray] = []
        self.finish: Literal["stop", "length"] | None = None
        self.closed = False
        """Whether its first token is being drawn, so that it is too late to join it."""
        self.computed = 0
        """How many tokens have their keys and values in the cache."""
        self.cached_tokens = 0
        self.pages: list[Page] = []
        """Its block table."""
        self.draft: list[int] = []
        """Guesses at its next tokens, while a step checks them."""
        self.long = False
        """Whether its cached keys have LongRoPE's long frequencies."""
        self.state: int | None = None
        """The slot of its recurrent state."""
        self.state_is_ahead = False
        """Whether that has taken in tokens that were thrown away."""
        self.stops: list[int] = []
        """The lengths, still to come, at which it leaves a snapshot of that state."""
        self._slots: np.ndarray | None = None
        self.forget_routes()
        self._check_finish()
        if self.matcher:
            self._follow(self.matcher, None)

    def forget_routes(self) -> None:
        given = self.params.prompt_routes
        self.routes: list[np.ndarray] = [] if given is None else list(given)
        """The experts of each token so far. A token that is computed again uses the same ones."""

    @property
    def cache_key(self) -> CacheKey:
        return self.params.adapter, self.request.scope, self.long

    @property
    def begun(self) -> bool:
        """Whether it has drawn a token."""
        return bool(self.versions)

    @property
    def joinable(self) -> bool:
        return bool(self.answers) and not (self.begun or self.closed)

    @property
    def width(self) -> int:
        """The most sequences that it can become. Greedy answers never part."""
        return len(self.answers) if self.params.temperature else 1

    @property
    def streams(self) -> list[int]:
        return [answer.stream for answer in self.answers[: self.width]]

    @property
    def must_compute(self) -> int:
        """Once it has ended, how many tokens the model must have read. Only routes need it to read a forced tail."""
        return max(len(self.request.prompt), len(self.tokens) - 1 if self.routes else 0)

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
        self.pages = pages
        self.computed = len(pages) * PAGE_TOKENS
        self._slots = None

    @property
    def scores_prompt(self) -> bool:
        """Whether this sequence still owes its request some prompt log-probs."""
        scored = self.request.prompt_logprobs
        owed = scored is not None and len(scored) < len(self.request.prompt)
        return owed and any(answer.index == 0 for answer in self.answers)

    def reusable_tokens(self) -> list[int]:
        """The prefix that may come from the cache: all but the tokens whose logits are needed."""
        scored = self.request.prompt_logprobs
        known = scored if scored and self.scores_prompt else self.tokens
        return self.keys(0, len(known) - 1)

    def join(self, request: Request) -> None:
        """Takes on the answers of a request of its own group."""
        for answer in request.answers():
            answer.shares_prompt = True
            self.answers.append(answer)

    def drop_abandoned(self) -> bool:
        """Forgets the answers whose requests were cancelled or have failed. Returns whether any is left."""
        self.answers = [answer for answer in self.answers if not answer.request.future.done()]
        return bool(self.answers)

    def fail(self, error: BaseException) -> None:
        for answer in self.answers:
            answer.request.fail(error)
        self.answers = []

    def branch(self, answers: list[Answer]) -> Sequence:
        """Moves some of its answers to a copy of itself, which has no place in the cache yet."""
        moved = set(answers)
        self.answers = [answer for answer in self.answers if answer not in moved]
        twin = copy.copy(self)
        twin.answers = answers
        twin.tokens = self.tokens.copy()
        twin.logprobs = self.logprobs.copy()
        twin.versions = self.versions.copy()
        twin.top_logprobs = self.top_logprobs.copy()
        twin.routes = self.routes.copy()
        twin._kept = self._kept.copy()
        twin.matcher = self.matcher and self.matcher.copy()
        twin.state = None
        twin.stops = []
        twin.hold([])
        return twin

    def part(self, draws: Draws, version: int) -> list[Sequence]:
        """Appends each answer's token. Returns a new sequence for each token other than the first answer's."""
        branches = []
        if len(draws.tokens) > 1:
            by_token: dict[int, list[Answer]] = {}
            for answer, token in zip(self.answers, draws.tokens, strict=True):
                by_token.setdefault(token, []).append(answer)
            del by_token[draws.tokens[0]]
            for token, answers in by_token.items():
                branches.append(self.branch(answers))
                branches[-1].append(token, draws.logprobs[draws.tokens.index(token)], version)
        self.append(draws.tokens[0], draws.logprobs[0], version)
        return branches

    def keep(self, tokens: np.ndarray, ahead: int | np.ndarray = 0) -> None:
        """Records which tokens its next one is drawn from, or for each token how far `ahead` of that it was kept."""
        if not len(tokens):  # Its logits are not finite.
            return
        pairs = np.empty((len(tokens), 2), np.int32)
        pairs[:, 0] = len(self.tokens) + ahead
        pairs[:, 1] = tokens
        # A wrong guess, or a step that ran out of memory, may have left some for these positions.
        while self._kept and self._kept[-1][0, 0] >= pairs[0, 0]:
            self._kept.pop()
        self._kept.append(pairs)

    def append(self, token: int, logprob: float, version: int) -> None:
        """Appends a token that was drawn, and those that its constraint then forces."""
        self._add(token, logprob)
        if self.matcher:
            self._follow(self.matcher, token)
        self._announce(version)

    def extend(self, tokens: list[int], logprobs: list[float], version: int) -> None:
        """Appends tokens that all its answers drew, up to its end."""
        if self.params.stop:
            for token, logprob in zip(tokens, logprobs, strict=True):
                self.append(token, logprob, version)
                if self.finish:
                    break
            return
        stops = self.request.stop_ids.intersection(tokens)
        count = min(tokens.index(stop) for stop in stops) + 1 if stops else len(tokens)
        self.tokens += tokens[:count]
        self.logprobs += logprobs[:count]
        self._check_finish()
        self._announce(version)

    def deliver(self, version: int) -> None:
        """Gives each answer to its request. That closes the sequence to new ones."""
        assert self.finish is not None
        self._announce(version)
        request, params = self.request, self.params
        allowed = self.matcher.report(len(request.prompt), len(self.logprobs)) if self.matcher else None
        kept = np.concatenate(self._kept) if self._kept else None
        for answer in self.answers:
            sample = Sample(
                tokens=self.tokens[len(request.prompt) :],
                logprobs=self.logprobs.copy(),
                versions=self.versions.copy(),
                finish=self.finish,
                prompt_logprobs=request.prompt_logprobs,
                top_logprobs=self.top_logprobs.copy() if params.top_logprobs else None,
                prompt_top_logprobs=request.prompt_top_logprobs if params.prompt_top_logprobs else None,
                routes=self._final_routes(),
                cached_tokens=len(request.prompt) - 1 if answer.shares_prompt else self.cached_tokens,
                kept=None if kept is None else kept[kept[:, 0] < len(self.tokens)],
                allowed=allowed,
            )
            answer.request.deliver(answer.index, sample)
        self.answers = []

    def _add(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self._check_finish()

    def _follow(self, matcher: Matcher, drawn: int | None) -> None:
        """Moves its matcher past a drawn token, and appends the tokens that leave no choice."""
        try:
            if drawn is not None:
                matcher.advance(drawn)
            forced = [] if self.finish else matcher.take_forced(self.request.max_length - len(self.tokens))
        except BadGrammar as error:
            self.fail(error)
            return
        for token in forced:
            if self.params.top_logprobs:
                self.top_logprobs.append([(token, 0.0)])
            self._add(token, 0.0)
            if self.finish:
                break

    def _announce(self, version: int) -> None:
        """Gives the new tokens their version, and streams them."""
        first = len(self.versions)
        self.versions += [version] * (len(self.logprobs) - first)
        for answer in self.answers:
            if on_token := answer.request.on_token:
                for at in range(first, len(self.logprobs)):
                    likeliest = self.top_logprobs[at] if self.top_logprobs else []
                    on_token(answer.index, self.tokens[len(self.request.prompt) + at], self.logprobs[at], likeliest)

    def _check_finish(self) -> None:
        if self.logprobs and (self.tokens[-1] in self.request.stop_ids or self._wrote_stop_string()):
            self.finish = "stop"
        elif len(self.tokens) >= self.request.max_length:
            self.finish = "length"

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
