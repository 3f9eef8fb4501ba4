"""A built-in or a user's function, which is handed the arguments that it names."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from treadle.errors import TreadleError, suggest
from treadle.usercode.plugins import choose


class Method:
    """An advantage estimator, a loss or a reducer, with the names of the arguments that it `takes`."""

    def __init__(self, kind: str, name: str, built_in: Mapping[str, Callable[..., Any]], offered: Sequence[str]):
        self.title = f"The {kind} {name}"
        self.built_in = name in built_in
        self._function = choose(kind, name, built_in)
        self.takes: set[str] = set()
        for parameter in inspect.signature(self._function).parameters.values():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TreadleError(f"{self.title} must name each argument that it wants, from: {', '.join(offered)}.")
            if parameter.name in offered:
                self.takes.add(parameter.name)
            elif parameter.default is parameter.empty:
                hint = suggest(parameter.name, offered)
                raise TreadleError(f"{self.title} takes {parameter.name!r}, which no {kind} is given. {hint}")

    def __call__(self, **offered: Any) -> Any:
        try:
            return self._function(**{name: offered[name] for name in self.takes})
        except Exception as error:
            error.add_note(f"{self.title} raised this.")
            raise

    def check_shape(self, result: Any, length: int, each: str, kinds: tuple[type, ...] = (Tensor,)) -> None:
        shape = tuple(np.shape(result)) if issubclass(type(result), kinds) else None
        if shape != (length,):
            found = type(result).__name__ if shape is None else f"shape {shape}"
            raise TreadleError(f"{self.title} must return a number for each {each}, in shape ({length},), not {found}.")

    def numbers(self, length: int, each: str, **offered: Any) -> np.ndarray:
        """Calls a function that gives `length` finite numbers and no gradient."""
        result = self(**offered)
        self.check_shape(result, length, each, (Tensor, np.ndarray, list))
        numbers = np.asarray(result.numpy() if isinstance(result, Tensor) else result, np.float64)
        if not np.isfinite(numbers).all():
            raise TreadleError(f"{self.title} returned a number that is not finite. Does it divide by 0?")
        return numbers
