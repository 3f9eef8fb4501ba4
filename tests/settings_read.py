"""Records which config keys this process reads."""

import contextlib
import sys
import typing

import pytest

from treadle.types.settings import Settings


@contextlib.contextmanager
def recording():
    """Yields the (class, field) pairs that are read meanwhile, outside validation: checking a value is not using it."""
    read = set()

    def get(settings, name):
        key = type(settings), name
        if key not in read and name in type(settings).__pydantic_fields__ and not in_validation(sys._getframe(1)):
            read.add(key)
        return object.__getattribute__(settings, name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Settings, "__getattribute__", get)
        yield read


def in_validation(frame):
    while frame and not frame.f_globals.get("__name__", "").startswith("pydantic."):
        frame = frame.f_back
    return frame is not None


def unread(model, read, prefix=""):
    """The dotted keys of a config class that are not among those `read`."""
    keys = set()
    for name, field in model.model_fields.items():
        kinds = typing.get_args(field.annotation) or (field.annotation,)
        sections = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Settings)]
        if sections:
            keys |= unread(sections[0], read, f"{prefix}{name}.")
        elif (model, name) not in read:
            keys.add(prefix + name)
    return keys
