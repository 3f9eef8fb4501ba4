"""Says what a run is waiting for, once nothing has advanced for a while."""

import contextlib
import faulthandler
import logging
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator

log = logging.getLogger(__name__)

QUIET_SECONDS = 120.0
SHOWN_PLACES = 3

_last = 0.0


def advanced() -> None:
    """Notes progress: a token was sampled, a pass was trained or an episode has come in."""
    global _last
    _last = time.monotonic()


class StallWatch:
    """A watchdog that logs what a stalled run is waiting for."""

    def __init__(self) -> None:
        self._what = "its next step"

    @contextlib.contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        before = self._what
        self._what = what
        advanced()
        try:
            yield
        finally:
            self._what = before
            advanced()

    @contextlib.contextmanager
    def watching(self, users_places: Callable[[], list[str]]) -> Iterator[None]:
        """Watches on a thread for the length of a block. `users_places` gives the lines that users' code is at."""
        advanced()
        ended = threading.Event()
        thread = threading.Thread(target=self._watch, args=(ended, users_places), name="treadle-stalls", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _watch(self, ended: threading.Event, users_places: Callable[[], list[str]]) -> None:
        since = _last
        patience = QUIET_SECONDS
        while not ended.wait(QUIET_SECONDS / 20):
            if sys.__stderr__:  # If C code keeps the interpreter from this thread too, Python prints every stack.
                faulthandler.dump_traceback_later(max(QUIET_SECONDS, 60), file=sys.__stderr__)
            if since != _last:
                since = _last
                patience = QUIET_SECONDS
                continue
            quiet = time.monotonic() - since
            if quiet > patience:
                patience *= 2
                places = Counter(users_places()).most_common(SHOWN_PLACES)
                where = ", ".join(f"{count} at {place.strip(' ()')}" for place, count in places)
                calls = f" Calls to your code that have not returned: {where}." if places else ""
                log.warning("Nothing has advanced for %.0f s. The run is waiting for %s.%s", quiet, self._what, calls)
        faulthandler.cancel_dump_traceback_later()
