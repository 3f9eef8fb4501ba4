"""Who a key belongs to. Issued keys are stored only as hashes."""

import hashlib
import json
import secrets
from pathlib import Path

from filelock import FileLock

from treadle.chat_api.refusals import Unauthorized
from treadle.errors import TreadleError, check_format
from treadle.runtime.files import write_atomically
from treadle.runtime.hub import read_json

FORMAT = 1
PREFIX = "tml-"  # The Tinker SDK sends no other keys.


class Keys:
    def __init__(self, state: Path) -> None:
        self._path = state / "keys.json"
        self._stamp: tuple[int, int] | None = None
        self._names: dict[str, str] = {}

    def tenant(self, key: str | None, *, issued_only: bool) -> str:
        if not key:
            raise Unauthorized("Send a key, as `X-API-Key` or `Authorization: Bearer`.")
        if name := self.names().get(_digest(key)):
            return f"name:{name}"
        if issued_only:
            raise Unauthorized("This key was not issued by the server. Its operator can run `treadle issue-key`.")
        return f"key:{_digest(key)}"

    def names(self) -> dict[str, str]:
        """Names by key hash. The file is read again when it changes, so a running server sees new and revoked keys."""
        if not self._path.exists():
            return {}
        status = self._path.stat()
        if (stamp := (status.st_ino, status.st_mtime_ns)) != self._stamp:
            stored = read_json(self._path)
            check_format(self._path, stored.get("format"), FORMAT)
            self._names, self._stamp = stored["keys"], stamp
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
            self._write({digest: owner for digest, owner in self.names().items() if owner != name})

    def _editing(self) -> FileLock:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self._path.with_suffix(".lock"))

    def _write(self, names: dict[str, str]) -> None:
        write_atomically(self._path, json.dumps({"format": FORMAT, "keys": names}, indent=2))


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
