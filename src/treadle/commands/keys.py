"""`treadle issue-key` and `treadle revoke-key`."""

from pathlib import Path


def issue_key(name: str, /, *, state: Path = Path("treadle-server")) -> None:
    """Print a new key for a user of the server. Only its hash is stored, so it cannot be shown again.

    Parameters
    ----------
    name
        The user.
    state
        The server's state folder.
    """
    from treadle.server.keys import Keys

    print(Keys(state.expanduser()).issue(name))


def revoke_key(name: str, /, *, state: Path = Path("treadle-server")) -> None:
    """Revoke all of a user's keys. Their checkpoints stay, and a new key with the same name reaches them.

    Parameters
    ----------
    name
        The user.
    state
        The server's state folder.
    """
    from treadle.server.keys import Keys

    Keys(state.expanduser()).revoke(name)
