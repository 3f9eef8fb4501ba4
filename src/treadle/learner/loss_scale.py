"""Loss scaling for float16, in which most of a policy gradient would round to zero."""

from dataclasses import dataclass

FIRST, LOWEST, HIGHEST = 2.0**16, 2.0**-8, 2.0**24
BACKOFF, PATIENCE = 8, 50


@dataclass
class LossScale:
    """A call that overflows is made again at a lower scale, so no step is skipped. A resumed run finds it anew."""

    value: float = FIRST
    _calm: int = 0

    def lower(self) -> bool:
        """False if it is as low as it goes. Then the scale is not at fault, and it starts afresh."""
        lowered = self.value > LOWEST
        self.value, self._calm = self.value / BACKOFF if lowered else FIRST, 0
        return lowered

    def passed(self) -> None:
        self._calm += 1
        if self._calm >= PATIENCE:
            self.value, self._calm = min(2 * self.value, HIGHEST), 0
