"""What crosses Ray: users' functions on the way out, and errors on the way back."""

import sys
from typing import Any

import ray
from ray.exceptions import RayTaskError


def cause(error: BaseException) -> BaseException:
    """The error as the actor raised it, without Ray's traceback in its message."""
    return error.cause if isinstance(error, RayTaskError) else error


def send_code_along(function: Any = None) -> None:
    """Has users' modules pickled by value, since they have no name that another process could import them by."""
    names = [name for name in list(sys.modules) if name.startswith("treadle_user_")]
    module = getattr(function, "__module__", None)
    if module in sys.modules and not str(module).startswith("treadle."):
        names.append(str(module))
    for name in names:
        ray.cloudpickle.register_pickle_by_value(sys.modules[name])
