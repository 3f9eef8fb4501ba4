"""Steps through a model's text, and reads the values that tool calls hold."""

import json
import re
from collections.abc import Iterator
from typing import Any

_SPACE = re.compile(r"\s*")
_VERBATIM = r"(<\|\"\|>|<escape>)(.*?)\1"  # Gemma quotes with a token, and escapes nothing.
_QUOTED = r"""('''|\"\"\"|'|")((?:\\.|[^\\])*?)\1"""
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|U([0-9a-fA-F]{8})|(.))", re.DOTALL)
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"', "/": "/"}
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


JSON = json.JSONDecoder(parse_constant=_refuse_constant, strict=False)


class Scanner:
    """A cursor in a model's text, which skips white space. A surprise raises ValueError, in words for the model."""

    def __init__(self, text: str, at: int = 0) -> None:
        self.text = text
        self.at = at

    def peek(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern, re.DOTALL).match(self.text, self._after_space())

    def take(self, pattern: str) -> re.Match[str] | None:
        if match := self.peek(pattern):
            self.at = match.end()
        return match

    def expect(self, pattern: str, fault: str) -> re.Match[str]:
        match = self.take(pattern)
        if match is None:
            raise ValueError(fault)
        return match

    def close(self, closer: str) -> None:
        """Takes a closing tag. It may be missing at the very end, where a stop string has taken it."""
        self.expect(rf"{re.escape(closer)}|\Z", f"{closer} must follow it")

    def json(self) -> Any:
        value, self.at = JSON.raw_decode(self.text, self._after_space())
        return value

    def literal(self) -> Any:
        """A value as Python, JSON or Gemma writes it. Templates mix the three."""
        text = self._string()
        if text is not None:
            return text
        if bracket := self.take(r"[\[(]"):
            return [self.literal() for _ in self.items(r"\]" if bracket[0] == "[" else r"\)")]
        if self.take(r"\{"):
            return self.pairs(":", r"\}")
        if constant := self.take(r"(?i:true|false|null|none)\b"):
            return _CONSTANTS[constant[0].lower()]
        number = self.expect(r"[-+]?(?:\d+(\.\d*)?|(\.\d+))([eE][-+]?\d+)?", "a value must be a literal")
        return float(number[0]) if any(number.groups()) else int(number[0])

    def pairs(self, between: str, end: str) -> dict[str, Any]:
        pairs = {}
        for _ in self.items(end):
            key = self._string()
            if key is None:
                key = self.expect(r"[^:=,(){}\[\]<]+", "every argument needs a name")[0].strip()
            self.expect(between, "every argument needs a name")
            pairs[key] = self.literal()
        return pairs

    def items(self, end: str) -> Iterator[None]:
        """Yields once for each item of a list, which the caller reads."""
        while not self.take(end):
            yield
            if not self.peek(end):
                self.expect(",", "a comma or a closing bracket is missing")

    def _after_space(self) -> int:
        return next(_SPACE.finditer(self.text, self.at)).end()

    def _string(self) -> str | None:
        if verbatim := self.take(_VERBATIM):
            return verbatim[2]
        if quoted := self.take(_QUOTED):
            text = _ESCAPE.sub(_unescaped, quoted[2])
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")  # Joins JSON's pairs.
        return None


def _unescaped(escape: re.Match[str]) -> str:
    digits = escape[1] or escape[2] or escape[3]
    return chr(int(digits, 16)) if digits else _ESCAPED.get(escape[4], escape[0])
