"""The one exception that users are meant to read."""

import difflib
from collections.abc import Iterable


class TreadleError(Exception):
    """A problem that the user can mend. The command line prints its message without a traceback."""


def suggest(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `name`, or else lists them all."""
    known = sorted(choices)
    nearest = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."
