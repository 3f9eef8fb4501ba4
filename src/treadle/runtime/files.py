"""Writes that a crash cannot leave half done, and that other accounts cannot read."""

import contextlib
import errno
import hashlib
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

UNFINISHED = ".unfinished"
OTHERS = stat.S_IRWXG | stat.S_IRWXO


def write_atomically(path: Path, text: str, *, private: bool = False) -> None:
    draft = path.with_name(path.name + UNFINISHED)
    if private:
        draft.unlink(missing_ok=True)  # One that a crash left keeps its mode.
        draft.touch(mode=0o600)
    draft.write_text(text, encoding="utf-8")
    _sync(draft)
    draft.replace(path)


def is_private(path: Path) -> bool:
    return path.exists() and not path.stat().st_mode & OTHERS


def close_to_others(path: Path) -> None:
    """Leaves a file or folder to its owner alone. It cannot close another owner's, or a mount without modes."""
    status = path.stat()
    if not status.st_mode & OTHERS or os.name == "nt" or status.st_uid != os.geteuid():
        return
    try:
        path.chmod(stat.S_IMODE(status.st_mode) & ~OTHERS)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a draft folder, which becomes `path` once the block has filled it."""
    draft = path.with_name(path.name + UNFINISHED)
    if draft.exists():
        shutil.rmtree(draft)
    draft.mkdir(parents=True)
    try:
        yield draft
        for written in [*draft.rglob("*"), draft]:
            _sync(written)
        draft.replace(path)
        _sync(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Renames it first, so that what a crash leaves cannot be taken for a whole folder."""
    draft = path.with_name(path.name + UNFINISHED)
    shutil.rmtree(draft, ignore_errors=True)
    shutil.rmtree(path.replace(draft))


def _sync(path: Path) -> None:
    if os.name == "nt":  # It syncs neither folders nor files that are open for reading.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
