"""Loss scaling for float16, in which most of a policy gradient would round to zero."""

from dataclasses import dataclass

FIRST = 2.0**16
LOWEST = 2.0**-8
HIGHEST = 2.0**24
BACKOFF = 8
PATIENCE = 50


@dataclass
class LossScale:
    """A dynamic loss scale.

    A call that overflows is made again at a lower scale, so no step is skipped. A resumed run finds it anew.
    """

    value: float = FIRST
    _calm: int = 0

    def lower(self) -> bool:
        """Lowers the scale, and says whether it could. If not, the scale is not at fault, and it starts afresh."""
        lowered = self.value > LOWEST
        self.value = self.value / BACKOFF if lowered else FIRST
        self._calm = 0
        return lowered

    def passed(self) -> None:
        """Notes a call that did not overflow. After enough of those, the scale doubles."""
        self._calm += 1
        if self._calm >= PATIENCE:
            self.value = min(2 * self.value, HIGHEST)
            self._calm = 0
