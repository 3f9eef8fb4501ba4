"""Loads the user's own code, named as `file.py:name`."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeAlias

from pydantic import PlainSerializer, WrapValidator

from treadle.errors import TreadleError, suggest
from treadle.usercode.blame import name_crashes
from treadle.usercode.importing import REFERENCE, UsersFile

FROM_PYTHON = "<python "


class Given(str):
    """An object in the place of a config's text. As text, and so once it is stored, it is only a description."""

    value: Any

    @classmethod
    def of(cls, value: Any) -> "Given":
        given = cls(name_of_object(value))
        given.value = value
        return given


def text_or_object(convert: Callable[[Any], Any]) -> WrapValidator:
    """A validator for a key that takes text or an object. `convert` takes the object, or raises ValueError."""

    def validate(value: Any, as_text: Callable[[Any], str]) -> str:
        if isinstance(value, Given):
            return value
        return as_text(value) if isinstance(value, str) else convert(value)

    return WrapValidator(validate)


def _given_code(value: Any) -> Given:
    if not callable(value):
        raise ValueError(f"give file.py:name, or from Python a function or a class, not {reprlib.repr(value)}")
    return Given.of(value)


KEEPS_OBJECTS = PlainSerializer(lambda text, info: str(text) if info.mode_is_json() else text, return_type=Any)
Code: TypeAlias = Annotated[str, text_or_object(_given_code), KEEPS_OBJECTS]


def name_of_object(value: Any) -> str:
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{FROM_PYTHON}{named.__module__}.{named.__qualname__}>"


def given_object(text: str) -> Any:
    """The object that a text which begins with FROM_PYTHON stands for."""
    if not isinstance(text, Given):
        raise TreadleError(
            f"{text} was passed from Python and cannot be loaded by name. Pass it again, or give it as file.py:name."
        )
    return text.value


def is_reference(text: str) -> bool:
    return text.startswith(FROM_PYTHON) or names_file(text)


def names_file(text: str) -> bool:
    return not text.startswith(FROM_PYTHON) and REFERENCE.fullmatch(text) is not None


def load_callable(reference: str) -> Callable[..., Any]:
    """The function or class that `file.py:name` names, imported into this process."""
    name_crashes()
    if reference.startswith(FROM_PYTHON):
        return given_object(reference)
    file, name = UsersFile.named_by(reference)
    return file.member(name)


def choose(what: str, name: str, built_in: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """A built-in by its name, or the user's own by `file.py:name`."""
    if name in built_in:
        return built_in[name]
    if is_reference(name):
        return load_callable(name)
    raise TreadleError(f"Unknown {what} {name!r}. {suggest(name, built_in)} Your own is written as file.py:name.")
