"""Errors with an HTTP status. Any other TreadleError is a 400.

Clients retry 408, 409, 429 and 5xx for minutes or for ever, so a refusal that waiting cannot mend never uses them.
"""

from treadle.errors import TreadleError


class Refusal(TreadleError):
    status = 400


class Unauthorized(Refusal):
    status = 401


class NotFound(Refusal):
    """Also the answer about another key's things, so that nobody learns whether they exist."""

    status = 404


class Disconnected(Refusal):
    """Nobody will read this one."""


class TooLarge(Refusal):
    status = 413
