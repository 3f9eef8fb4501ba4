"""Saved checkpoints. Each is a folder with a random name, so no name that a client chose ever reaches a path."""

import json
import logging
import re
import shlex
import shutil
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from treadle.chat_api.refusals import NotFound, Refusal
from treadle.errors import TreadleError, check_format
from treadle.runtime.files import UNFINISHED, checksum, new_folder, remove_folder, write_atomically
from treadle.runtime.hub import read_json
from treadle.server.keys import NAMED

log = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "checkpoint.json"
Kind = Literal["weights", "sampler_weights", "external_weights"]
"""`weights` has the optimizer too, in the learner's format. The others are PEFT adapters."""

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}")


@dataclass(kw_only=True)
class Checkpoint:
    tenant: str
    model_id: str
    kind: Kind
    name: str
    base_model: str
    lora: dict[str, Any]
    """The adapter's LoraConfig."""
    run_metadata: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    expires: float | None = None
    created: float = field(default_factory=time.time)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    size: int = 0
    sha256: dict[str, str] = field(default_factory=dict)
    """By file. The first release kept none."""

    @property
    def uri(self) -> str:
        return f"tinker://{self.model_id}/{self.kind}/{self.name}"


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise Refusal(f"{name!r} cannot name a checkpoint. Use up to 200 letters, digits, `_`, `.` and `-`.")


class CheckpointStore:
    """Every tenant's checkpoints, on disk and indexed in memory.

    `write` and `erase` block and touch no shared state, so they suit a thread. The rest is for the event loop.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._known: dict[tuple[str, str], Checkpoint] = {}
        for draft in root.glob(f"*{UNFINISHED}"):
            shutil.rmtree(draft)
        for checkpoint in sorted(filter(None, map(_read, root.glob("*/"))), key=lambda each: each.created):
            if replaced := self.add(checkpoint):  # The server died between writing one and erasing the other.
                self.erase(replaced)

    def folder(self, checkpoint: Checkpoint) -> Path:
        return self._root / checkpoint.id

    def whole_folder(self, checkpoint: Checkpoint) -> Path:
        """The checkpoint's folder, once its checksums match. It reads every file, so it suits a thread."""
        folder = self.folder(checkpoint)
        files = [file for file in folder.glob("*") if file.name != MANIFEST and file.suffix != UNFINISHED]
        sums = {file.name: checksum(file) for file in files if file.name in checkpoint.sha256}
        if sums != checkpoint.sha256 or sum(file.stat().st_size for file in files) < checkpoint.size:
            log.warning("The files in %s are not the ones that were saved.", folder)
            raise Refusal(f"{checkpoint.uri} is damaged on the server's disk. Use another, and delete this one.")
        return folder

    def named_owners(self) -> set[str]:
        return {tenant.removeprefix(NAMED) for tenant, _ in self._known if tenant.startswith(NAMED)}

    def of(self, tenant: str) -> list[Checkpoint]:
        return [checkpoint for checkpoint in self._known.values() if checkpoint.tenant == tenant]

    def find(self, tenant: str, uri: str) -> Checkpoint | None:
        return self._known.get((tenant, uri))

    def get(self, tenant: str, uri: str) -> Checkpoint:
        if checkpoint := self.find(tenant, uri):
            return checkpoint
        form = f"tinker://<model id>/<{'|'.join(get_args(Kind))}>/<name>"
        raise NotFound(f"This key has no checkpoint {uri!r}. A save returns one, as {form}.")

    def with_id(self, id: str) -> Checkpoint | None:
        """The checkpoint with this id, whoever owns it. It is for signed links."""
        return next((checkpoint for checkpoint in self._known.values() if checkpoint.id == id), None)

    def expired(self) -> list[Checkpoint]:
        return [each for each in self._known.values() if each.expires is not None and each.expires < time.time()]

    def add(self, checkpoint: Checkpoint) -> Checkpoint | None:
        """Puts a checkpoint in the index, and returns the one that it replaces."""
        replaced = self._known.pop((checkpoint.tenant, checkpoint.uri), None)
        self._known[checkpoint.tenant, checkpoint.uri] = checkpoint
        return replaced

    def forget(self, checkpoint: Checkpoint) -> bool:
        """Drops a checkpoint from the index. Returns False if it had been deleted or replaced already."""
        known = self.find(checkpoint.tenant, checkpoint.uri) is checkpoint
        if known:
            del self._known[checkpoint.tenant, checkpoint.uri]
        return known

    def set_expiry(self, checkpoint: Checkpoint, seconds: float | None) -> None:
        checkpoint.expires = None if seconds is None else time.time() + seconds
        write_atomically(self.folder(checkpoint) / MANIFEST, _manifest(checkpoint))

    def write(self, checkpoint: Checkpoint, fill: Callable[[Path], None]) -> None:
        with new_folder(self.folder(checkpoint)) as draft:
            fill(draft)
            checkpoint.size = sum(file.stat().st_size for file in draft.iterdir())
            checkpoint.sha256 = {file.name: checksum(file) for file in draft.iterdir()}
            (draft / MANIFEST).write_text(_manifest(checkpoint))

    def erase(self, checkpoint: Checkpoint) -> None:
        remove_folder(self.folder(checkpoint))


def _manifest(checkpoint: Checkpoint) -> str:
    return json.dumps({"format": FORMAT, **asdict(checkpoint)}, indent=2)


def _read(folder: Path) -> Checkpoint | None:
    path = folder / MANIFEST
    try:
        fields = read_json(path)
        checkpoint = msgspec.convert(fields, Checkpoint) if fields.get("format") == FORMAT else None
    except (TreadleError, msgspec.ValidationError):
        fields, checkpoint = {}, None
    if isinstance(fields.get("format"), int):
        check_format(path, fields["format"], FORMAT)
    if checkpoint and checkpoint.id == folder.name:
        return checkpoint
    remedy = f"Restore it, or to drop the checkpoint run: {shlex.join(['rm', '-r', str(folder)])}"
    log.warning("%s is missing or damaged, so its checkpoint is not served. %s", path, remedy)
    return None
