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
    """A token was sampled, a pass was trained or an episode has come in."""
    global _last
    _last = time.monotonic()


class StallWatch:
    def __init__(self) -> None:
        self._what = "its next step"

    @contextlib.contextmanager
    def waiting_for(self, what: str) -> Iterator[None]:
        before, self._what = self._what, what
        advanced()
        try:
            yield
        finally:
            self._what = before
            advanced()

    @contextlib.contextmanager
    def watching(self, users_places: Callable[[], list[str]]) -> Iterator[None]:
        """`users_places` gives the lines that users' code is at."""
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
        since, patience = _last, QUIET_SECONDS
        while not ended.wait(QUIET_SECONDS / 20):
            if sys.__stderr__:  # If C code keeps the interpreter from this thread too, Python prints every stack.
                faulthandler.dump_traceback_later(max(QUIET_SECONDS, 60), file=sys.__stderr__)
            if since != _last:
                since, patience = _last, QUIET_SECONDS
            elif (quiet := time.monotonic() - since) > patience:
                patience *= 2
                places = Counter(users_places()).most_common(SHOWN_PLACES)
                where = ", ".join(f"{count} at {place.strip(' ()')}" for place, count in places)
                calls = f" Calls to your code that have not returned: {where}." if places else ""
                log.warning("Nothing has advanced for %.0f s. The run is waiting for %s.%s", quiet, self._what, calls)
        faulthandler.cancel_dump_traceback_later()
