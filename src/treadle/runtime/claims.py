"""Holds a folder for one process, on any machine that can see it."""

import contextlib
import shlex
import socket
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from treadle.errors import TreadleError
from treadle.runtime.mounts import mount_of

LOCK = "lock"
LOOK_SECONDS = 0.2
"""`is_claimed` holds the lock for a moment."""
HOLDER = "lock.host"


@contextlib.contextmanager
def claim(folder: Path, refusal: str) -> Iterator[None]:
    """Locks a folder for this process, or raises `refusal` if another has it.

    The system frees a lock however its process ends. Where locks stay on one machine, a file names that machine.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=LOOK_SECONDS)
    except Timeout:
        raise TreadleError(refusal) from None
    with contextlib.ExitStack() as stack:
        stack.callback(lock.release)
        refuse_other_machines(folder)
        if not mount_of(folder).locks_hold:
            (folder / HOLDER).write_text(socket.gethostname())
        stack.callback((folder / HOLDER).unlink, missing_ok=True)
        yield


def refuse_other_machines(folder: Path) -> None:
    holder = folder / HOLDER
    if not holder.exists():
        return
    mount = mount_of(folder)
    if mount.locks_hold:
        return
    host = holder.read_text(errors="replace")
    if host not in ("", socket.gethostname()):
        raise TreadleError(
            f"{host[:80]} is using {folder}, or was until it crashed. This {mount.kind} mount does not share locks "
            f"between machines. If nothing is running there, run: rm {shlex.quote(str(holder))}"
        )


def is_claimed(folder: Path) -> bool:
    """Whether a process holds the folder's lock. Asking writes nothing."""
    import fcntl  # Only Unix has it.

    try:
        with (folder / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return (folder / HOLDER).exists() and (folder / HOLDER).read_text(errors="replace") != socket.gethostname()
