"""The server's state folder, which is its owner's alone."""

from pathlib import Path

from treadle.runtime.claims import LOCK
from treadle.runtime.files import close_to_others

OWN = ("keys.", "revoked", "checkpoints", "idle", LOCK)
"""How the names of the server's files and folders begin."""


def open_state(state: Path) -> None:
    """Makes the folder, or closes one that is open. If it holds other things too, only the server's are closed."""
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    (state / "checkpoints").mkdir(mode=0o700, exist_ok=True)
    if all(entry.name.startswith(OWN) for entry in state.iterdir()):
        close_to_others(state)
    for name in ("keys.json", "checkpoints"):
        if (state / name).exists():
            close_to_others(state / name)
