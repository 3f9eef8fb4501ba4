"""Who a key belongs to. Issued keys are stored only as hashes.

Each revoked key leaves a file in `revoked/`. Those are only ever added, so no restored copy of a file undoes one.
"""

import hashlib
import json
import logging
import secrets
import shlex
from pathlib import Path

from filelock import FileLock

from treadle.chat_api.refusals import Unauthorized, Unavailable
from treadle.errors import TreadleError, check_format
from treadle.runtime.files import write_atomically
from treadle.runtime.hub import read_json
from treadle.server.state import open_state

log = logging.getLogger(__name__)

FORMAT = 1
NAMED = "name:"
PREFIX = "tml-"  # The Tinker SDK sends no other keys.


class Keys:
    """The API keys that were issued for a state folder."""

    def __init__(self, state: Path) -> None:
        self._path = state / "keys.json"
        self._revoked = state / "revoked"
        self._stamp: tuple[int, int, int] | None = None
        self._reported = ""
        self._names: dict[str, str] = {}

    def tenant(self, key: str | None, *, issued_only: bool) -> str:
        if not key:
            raise Unauthorized("Send a key, as `X-API-Key` or `Authorization: Bearer`.")
        try:
            name = self._listed().get(_digest(key))
        except TreadleError as error:
            if self._reported != str(error):
                self._reported = str(error)
                log.error("%s", error)
            raise Unavailable("The server cannot read its keys. Its log says how to mend that.") from error
        if self._is_revoked(_digest(key)):
            raise Unauthorized("This key was revoked, and is not issued any more. The operator can issue another.")
        if name:
            return NAMED + name
        if issued_only:
            raise Unauthorized("This key was not issued by the server. Its operator can run `treadle issue-key`.")
        return f"key:{_digest(key)}"

    def names(self) -> dict[str, str]:
        """The names of the keys in force, by key hash."""
        return {digest: name for digest, name in self._listed().items() if not self._is_revoked(digest)}

    def _is_revoked(self, digest: str) -> bool:
        return (self._revoked / digest).exists()

    def _listed(self) -> dict[str, str]:
        """The names in `keys.json`, by key hash. It is read again when it changes, so new keys work at once."""
        if not self._path.exists():
            return {}
        status = self._path.stat()
        stamp = (status.st_ino, status.st_mtime_ns, status.st_size)
        if stamp != self._stamp:
            self._names = self._read()
            self._stamp = stamp
        return self._names

    def issue(self, name: str) -> str:
        """A new key for `name`. Keys with one name share their adapters and checkpoints."""
        if not name:
            raise TreadleError("A key needs a name.")
        key = PREFIX + secrets.token_urlsafe(32)
        with self._editing():
            self._write({**self.names(), _digest(key): name})
        return key

    def revoke(self, name: str) -> None:
        with self._editing():
            if name not in self.names().values():
                raise TreadleError(f"{self._path} has no key called {name!r}.")
            self._revoked.mkdir(mode=0o700, exist_ok=True)
            for digest, owner in self.names().items():
                if owner == name:
                    write_atomically(self._revoked / digest, json.dumps({"format": FORMAT, "name": name}), private=True)
            self._write(self.names())

    def _read(self) -> dict[str, str]:
        try:
            stored = read_json(self._path)
        except TreadleError:
            stored = {}
        if "format" in stored:
            check_format(self._path, stored["format"], FORMAT)
            if isinstance(stored.get("keys"), dict):
                return stored["keys"]
        raise TreadleError(
            f"{self._path} is damaged. Keys that are issued again under the same names get their checkpoints back. "
            f"Restore it, or first run: {shlex.join(['mv', str(self._path), f'{self._path}.damaged'])}"
        )

    def _editing(self) -> FileLock:
        open_state(self._path.parent)
        return FileLock(self._path.with_suffix(".lock"))

    def _write(self, names: dict[str, str]) -> None:
        write_atomically(self._path, json.dumps({"format": FORMAT, "keys": names}, indent=2), private=True)


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
