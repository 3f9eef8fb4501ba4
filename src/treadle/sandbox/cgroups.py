"""A control group for each sandbox, where this user may make one, so that the kernel limits all its memory."""

import contextlib
import functools
import os
import re
import uuid
from pathlib import Path

import psutil

ROOT = Path("/sys/fs/cgroup")


class MemoryGroup:
    """A cgroup with a memory limit, of version 1 or 2."""

    def __init__(self, parent: Path, limit: int) -> None:
        self._path = parent / f"treadle-{os.getpid()}-{uuid.uuid4().hex[:8]}"
        self._path.mkdir()
        self._is_v1 = (self._path / "tasks").exists()
        if self._is_v1:
            memory, swap, swap_limit = "memory.limit_in_bytes", "memory.memsw.limit_in_bytes", limit
        else:
            memory, swap, swap_limit = "memory.max", "memory.swap.max", 0
        try:
            (self._path / memory).write_text(str(limit))
            if (self._path / swap).exists():  # A kernel may not count swap.
                (self._path / swap).write_text(str(swap_limit))
        except OSError:
            self.remove()
            raise

    def open_procs(self) -> int:
        """Opens the group's list of processes. One that writes 0 to the file descriptor joins the group."""
        return os.open(self._path / ("tasks" if self._is_v1 else "cgroup.procs"), os.O_WRONLY)

    def kills(self) -> int:
        events = (self._path / ("memory.oom_control" if self._is_v1 else "memory.events")).read_text()
        return sum(map(int, re.findall(r"^oom_kill (\d+)", events, re.MULTILINE)))

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._path.rmdir()


@functools.cache
def parent_group() -> Path | None:
    for parent in _candidates():
        try:
            MemoryGroup(parent, 2**30).remove()
        except OSError:
            continue
        for left in parent.glob("treadle-[0-9]*-*"):  # By runs that were killed.
            with contextlib.suppress(OSError, ValueError):
                if not psutil.pid_exists(int(left.name.split("-")[1])):
                    left.rmdir()
        return parent
    return None


def _candidates() -> list[Path]:
    """Where a group might be made: under this process's own, so that its limits still hold."""
    own = Path("/proc/self/cgroup")
    found = []
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):
            found.append(ROOT / "memory" / path.lstrip("/"))
        elif not controllers and (ROOT / "cgroup.controllers").exists():
            # In version 2 a group with processes cannot limit its children. A user's systemd allows siblings.
            group = ROOT / path.lstrip("/")
            found.append(group)
            if "/user@" in str(group.parent):
                found.append(group.parent)
    return found
