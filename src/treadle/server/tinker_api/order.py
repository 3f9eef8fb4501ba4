"""Runs a model's requests in the order of their `seq_id`, in whatever order they arrive."""

import asyncio

from treadle.chat_api.refusals import Refusal

# The SDK sends the first chunk of a batch last, but it sends an update or a save only after all that comes before.
CHUNK_GAP_SECONDS = 60.0
GAP_SECONDS = 2.0


class Gap(Refusal):
    """An earlier request never arrived."""


class RequestOrder:
    def __init__(self) -> None:
        self._next = 1
        self._turns: dict[int, asyncio.Future[None]] = {}
        self._spent: set[int] = set()
        self._latest_whole = 0
        self._timer: asyncio.TimerHandle | None = None

    def arrive(self, seq_id: int, *, chunk: bool) -> asyncio.Future[None]:
        """Resolves when it is the request's turn. Call `leave` afterwards, whether or not the turn was taken."""
        if seq_id < self._next or seq_id in self._spent:
            raise Refusal(f"It is too late for request {seq_id} of this model, which is at request {self._next}.")
        turn = self._turns[seq_id] = asyncio.get_running_loop().create_future()
        if not chunk:
            self._latest_whole = max(self._latest_whole, seq_id)
        self._advance()
        return turn

    def leave(self, seq_id: int) -> None:
        if self._turns.pop(seq_id, None) is not None:
            self._spent.add(seq_id)
            self._advance()

    def _advance(self) -> None:
        while self._next in self._spent:
            self._spent.remove(self._next)
            self._next += 1
        if self._timer:
            self._timer.cancel()
        turn = self._turns.get(self._next)
        if turn is not None:
            if not turn.done():
                turn.set_result(None)
        elif self._turns:
            seconds = GAP_SECONDS if self._latest_whole > self._next else CHUNK_GAP_SECONDS
            self._timer = asyncio.get_running_loop().call_later(seconds, self._give_up)

    def _give_up(self) -> None:
        """Fails all that waits: an update must not go ahead on part of its batch."""
        message = (
            f"Request {self._next} of this model never arrived, so the requests behind it were not run. "
            "It may have failed in the client, or been over limits.body_mb. New requests will run."
        )
        for turn in self._turns.values():
            if not turn.done():
                turn.set_exception(Gap(message))
        self._next = max(*self._turns, *self._spent, 0) + 1
        self._turns.clear()
        self._spent.clear()
