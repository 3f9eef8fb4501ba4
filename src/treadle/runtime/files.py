"""Writes that a crash cannot leave half done."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

UNFINISHED = ".unfinished"


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(path.name + UNFINISHED)
    draft.write_text(text, encoding="utf-8")
    _sync(draft)
    draft.replace(path)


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
