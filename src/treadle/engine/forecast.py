"""Forecasts how many pages the running sequences will come to hold, from how long answers have been."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from treadle.engine.cache.pages import PAGE_TOKENS

REMEMBERED, INTERVALS = 2048, 16
HORIZON = 1 / 4
"""How far ahead it looks, as a share of the longest answer allowed. Room for every answer to its very end would leave
the cache half empty, and the extra steps cost more than the pre-emptions that they save."""


@dataclass(frozen=True)
class Growth:
    """One sequence, as the forecast sees it."""

    drawn: int
    left: int
    """The most tokens that it may still draw."""
    pages: int
    """Those that it alone holds, and so frees when it ends."""

    @property
    def horizon(self) -> float:
        return (self.drawn + self.left) * HORIZON


class Forecast:
    """Remembers the lengths of recent answers, and estimates from them the demand for pages."""

    def __init__(self) -> None:
        self._ended: deque[tuple[int, bool]] = deque(maxlen=REMEMBERED)

    def record(self, length: int, stopped: bool) -> None:
        """Notes an answer's length. One that met its limit only tells that it would have been longer."""
        self._ended.append((length, stopped))

    def demand(self, running: list[Growth]) -> "Demand":
        """Kaplan and Meier's estimate, since the answers that have ended so far are the short ones."""
        seen = np.array([*self._ended, *((each.drawn, False) for each in running)], np.int64).reshape(-1, 2)
        stops, counts = np.unique(seen[seen[:, 1] > 0, 0], return_counts=True)
        at_risk = len(seen) - np.searchsorted(np.sort(seen[:, 0]), stops)
        # One more that goes on for ever, so that no length is ruled out.
        return Demand(stops, np.cumprod([1.0, *(1 - counts / (at_risk + 1))]), running)


class Demand:
    """The pages that some sequences will hold at each time to come: a mean and a variance."""

    def __init__(self, stops: np.ndarray, survival: np.ndarray, running: list[Growth]) -> None:
        self._stops, self._survival, self._growths = stops, survival, list(running)
        self._times = np.empty(0)
        self._mean = self._variance = np.zeros(INTERVALS)

    def add(self, growth: Growth) -> float:
        """Adds a sequence. Returns the most new pages that they all will need, plus one standard deviation."""
        self._growths.append(growth)
        new = [growth]
        if not len(self._times) or growth.horizon > self._times[-1]:
            self._times = np.linspace(0, max(each.horizon for each in self._growths), INTERVALS + 1)
            self._mean = np.zeros(INTERVALS)
            self._variance = np.zeros(INTERVALS)
            new = self._growths
        drawn, left, pages = np.array([(each.drawn, each.left, each.pages) for each in new]).T[:, :, None]
        # A sequence that is alive at the start of an interval counts with its size at the end of it.
        alive = self._alive(drawn + self._times[:-1]) / self._alive(drawn) * (self._times[:-1] <= left)
        size = pages + np.ceil(np.minimum(self._times[1:], left) / PAGE_TOKENS)
        self._mean = self._mean + (alive * size - pages).sum(0)
        self._variance = self._variance + (alive * (1 - alive) * size**2).sum(0)
        return float((self._mean + np.sqrt(self._variance)).max())

    def _alive(self, lengths: np.ndarray) -> np.ndarray:
        return self._survival[np.searchsorted(self._stops, lengths, "right")]
