"""What crosses Ray: users' functions on the way out, and errors on the way back."""

import sys
from typing import Any

import ray
from ray.exceptions import RayTaskError


def cause(error: BaseException) -> BaseException:
    """The error as the actor raised it, without Ray's traceback in its message."""
    return error.cause if isinstance(error, RayTaskError) else error


def send_code_along(function: Any = None) -> None:
    """A user's file has no name that another process could import it by, so its functions travel whole."""
    names = [name for name in list(sys.modules) if name.startswith("treadle_user_")]
    if (own := getattr(function, "__module__", None)) in sys.modules and not str(own).startswith("treadle."):
        names.append(str(own))
    for name in names:
        ray.cloudpickle.register_pickle_by_value(sys.modules[name])
