"""Reads run folders for the page, and writes nothing to them."""

import contextlib
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cached_property
from itertools import islice
from pathlib import Path

import msgspec

from treadle.errors import TreadleError
from treadle.monitor.findings import diagnose
from treadle.monitor.metrics import Metrics
from treadle.queue.database import Database
from treadle.queue.records import read_group
from treadle.queue.search import Search, find_groups, kept_groups
from treadle.report.groups import Json, summary, whole_group
from treadle.report.tokens import Speller
from treadle.run.folder import RunFolder
from treadle.runtime.claims import LOCK

log = logging.getLogger(__name__)

PAGE_GROUPS = 40
SAMPLE_GROUPS, SAMPLE_BYTES = 256, 8_000_000
ZERO_WHEN_ABSENT = ("episodes/ended/", "ledger/dropped/")


class RunReader:
    def __init__(self, folder: RunFolder, name: str, parent: "RunReader | None" = None) -> None:
        """A warm-up is a run of its own, with a `parent`."""
        self.folder, self.name, self.parent = folder, name, parent

    def stamp(self) -> object:
        """Changes whenever `overview` would."""
        files = (self.folder.metrics.path, self.folder.path / "config.json")
        return [(stat.st_mtime_ns, stat.st_size) for stat in (file.stat() for file in files if file.exists())]

    def overview(self) -> Json:
        config, lines = self._config(), self.folder.metrics.read()
        return {
            "name": self.name,
            "parent": self.parent and self.parent.name,
            "model": Path(config["model"]).name,
            "steps": config["steps"],
            "supervised": self._supervised(),
            "metrics": _columns(lines),
            "findings": [asdict(finding) for finding in diagnose(lines)],
        }

    def find(self, search: Search) -> Json:
        """One page of the list."""
        groups, supervised = [], self._supervised()
        with self._queue() as db:
            numbers = list(islice(find_groups(db, search), PAGE_GROUPS + 1)) if db else []
            for number in numbers[:PAGE_GROUPS]:
                if db and (records := read_group(db, number)):
                    groups.append(summary(number, records, supervised))
        return {"groups": groups, "more": len(numbers) > PAGE_GROUPS}

    def group(self, number: int) -> Json:
        if (group := self._group(number)) is None:
            raise TreadleError(f"{self.name} does not hold that group. `queue.keep_steps` deletes old ones.")
        return group

    def sample(self) -> Json:
        """Whole groups, spread evenly from the first to the last."""
        with self._queue() as db:
            numbers = kept_groups(db) if db else []
        groups, room = {}, SAMPLE_BYTES
        for index in islice(_spread(len(numbers)), SAMPLE_GROUPS):
            if (group := self._group(numbers[index])) is None:  # The trainer has just deleted it.
                continue
            encoded = msgspec.json.encode(group)
            if len(encoded) <= room:
                groups[index], room = msgspec.Raw(encoded), room - len(encoded)
            elif groups:
                break
        return {"groups": [groups[index] for index in sorted(groups)], "total": len(numbers)}

    def _group(self, number: int) -> Json | None:
        with self._queue() as db:
            records = read_group(db, number) if db else []
        if not records:
            return None
        speller, note = self._speller
        return whole_group(number, records, self._supervised(), speller) | {"note": note}

    def _config(self) -> Json:
        """As stored, so that a run with settings that this Treadle does not know can still be seen."""
        return self.folder.record()["config"]

    def _supervised(self) -> bool:
        return self._config()["algorithm"]["loss"] == "sft"

    @cached_property
    def _speller(self) -> tuple[Speller | None, str | None]:
        try:
            return Speller(self._config()["model"]), None
        except TreadleError as error:
            note = f"The tokenizer is not available, so this is the stored text, without tokens. {error}"
            log.warning("%s: %s", self.name, note)
            return None, note

    @contextlib.contextmanager
    def _queue(self) -> Iterator[Database | None]:
        if not self.folder.queue_path.exists():
            yield None
            return
        with contextlib.closing(Database(self.folder.queue_path, read_only=True)) as db:
            yield db if db.created else None


class Runs:
    """The runs that the user named, and their warm-ups. Either may begin while it is being watched."""

    def __init__(self, paths: Sequence[str]) -> None:
        if not paths:
            raise TreadleError("Name at least one run folder.")
        folders = {Path(os.path.abspath(Path(path).expanduser())): path for path in paths}  # noqa: PTH100
        self._all: list[RunReader] = []
        for path, name in zip(folders, _names(list(folders)), strict=True):
            run = RunReader(RunFolder(path), name)
            if not (run.folder.exists or run.folder.warmup.exists):
                if (path / LOCK).exists():
                    raise TreadleError(f"The run in {folders[path]} has not begun. Try again once its model is loaded.")
                raise TreadleError(f"{folders[path]} is not a run folder. Give the `out` folder of `treadle train`.")
            self._all.append(run)
            if run.folder.warmup.path not in folders:
                self._all.append(RunReader(run.folder.warmup, f"{name} (warm-up)", run))

    def __iter__(self) -> Iterator[RunReader]:
        return (run for run in self._all if run.folder.exists)

    def named(self, name: str) -> RunReader:
        for run in self:
            if run.name == name:
                return run
        raise TreadleError(f"There is no run {name!r} here.")


def _names(paths: list[Path]) -> list[str]:
    """As little of each path's end as tells it from the others."""
    names = [path.name for path in paths]
    for depth in range(2, max(len(path.parts) for path in paths) + 1):
        uses = Counter(names)
        names = ["/".join(p.parts[-depth:]) if uses[n] > 1 else n for p, n in zip(paths, names, strict=True)]
    return [name.encode(errors="replace").decode() for name in names]


def _columns(lines: list[Metrics]) -> list[tuple[str, list[float], list[float]]]:
    """Each metric's name, steps and values."""
    columns: dict[str, dict[float, float]] = defaultdict(dict)
    for line in sorted(lines, key=lambda line: line["step"]):
        for key, value in line.items():
            if key != "step" and (value is None or isinstance(value, int | float)):
                columns[key][line["step"]] = value
    zeros = dict.fromkeys(columns.get("time/step", ()), 0.0)
    for key in [key for key in columns if key.startswith(ZERO_WHEN_ABSENT)]:
        columns[key] = dict(sorted((zeros | columns[key]).items()))
    return [(key, list(column), list(column.values())) for key, column in columns.items()]


def _spread(count: int) -> Iterator[int]:
    """Every index, in an order of which each beginning is spread evenly: the ends, the middle, the quarters..."""
    yield from {0, count - 1} if count else ()
    gaps = [(0, count - 1)]
    for low, high in gaps:
        if high - low > 1:
            yield (middle := (low + high) // 2)
            gaps += [(low, middle), (middle, high)]
