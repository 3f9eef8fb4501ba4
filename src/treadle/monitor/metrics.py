"""`metrics.jsonl`: one flat JSON object a line, each with its `step`."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

from treadle.errors import TreadleError
from treadle.runtime.files import write_atomically

Metrics = dict[str, float]


class MetricsLog:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[Metrics]:
        """Every whole line. A crash or a live writer may leave the last one unfinished."""
        lines = self.path.read_bytes().split(b"\n")[:-1] if self.path.exists() else []
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise TreadleError(f"{self.path} has a line that is not JSON ({error}). Remove that line.") from error

    def append(self, metrics: Mapping[str, float]) -> None:
        with self.path.open("a") as file:
            file.write(_line(metrics))

    def forget_after(self, step: int) -> None:
        write_atomically(self.path, "".join(_line(line) for line in self.read() if line["step"] <= step))


def _line(metrics: Mapping[str, float | None]) -> str:
    # JSON has no NaN, and strict readers refuse Python's spelling of it.
    return json.dumps({k: v if v is not None and math.isfinite(v) else None for k, v in metrics.items()}) + "\n"
