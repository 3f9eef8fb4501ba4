"""Describes the public surface, and records it in surface.json.

    python tests/promises/surface.py [CLASS.MEMBER ...]

The promise covers what the manual shows. So a member of a class is recorded only once it is named here.
Recording refuses a surface that would break a program written against the recorded one.
"""

import dataclasses
import inspect
import json
import sys
from pathlib import Path

from pydantic import BaseModel

import treadle
from treadle.cli import app
from treadle.config.keys import config_keys
from treadle.recipes import recipe_names
from treadle.server.app import ROUTERS
from treadle.server.config import ServerConfig

RECORD = Path(__file__).with_name("surface.json")
PLAIN = (bool, int, float, str, tuple, type(None))
SPECIAL = ("__call__", "__enter__", "__exit__", "__iter__", "__next__", "__aiter__", "__anext__")


def describe(promised):
    """Each public thing by its name, with its parameters if it has any. Of members, only those in `promised`."""
    surface = {}
    for name in treadle.__all__:
        found = _python(f"python {name}", getattr(treadle, name))
        surface |= {key: parameters for key, parameters in found.items() if "." not in key or key in promised}
    for name in app:
        if not name.startswith("-"):
            surface[f"command {name}"] = _parameters(app[name].default_command)
    for owner, model in (("run", treadle.Config), ("server", ServerConfig)):
        surface |= {f"{owner} key {key}": [] for key, _ in config_keys(model)}
    routes = [route for router in ROUTERS for route in _routes(router)]
    surface |= {f"route {method} {path}": [] for path, methods in routes for method in methods}
    return dict(sorted((surface | {f"recipe {name}": [] for name in recipe_names()}).items()))


def breaks(recorded, current):
    """What a program written against `recorded` would trip over."""
    for name, before in recorded.items():
        if name not in current:
            yield f"{name} is gone"
            continue
        # A parameter may gain a default.
        now = [bare if (bare := each.partition("=")[0]) in before else each for each in current[name]]
        in_order = [each for each in before if not each.startswith("*")]
        if now[: len(in_order)] != in_order or not set(before) <= set(now):
            yield f"{name} took {before}, and now takes {now}"
        elif required := [each for each in now if each not in before and "=" not in each]:
            yield f"{name} now needs {required}"


def _python(name, thing):
    if not inspect.isclass(thing):
        return {name: _parameters(thing)}
    if issubclass(thing, BaseModel):  # Their keys are listed apart.
        return {name: []}
    members = {name: [] if issubclass(thing, Exception) else _parameters(thing)}
    fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    own = [base for base in thing.__mro__ if base.__module__.startswith("treadle")]
    for member in {*fields, *(member for base in own for member in vars(base))}:
        if member in SPECIAL or not member.startswith("_"):
            value = getattr(thing, member, None)
            members[f"{name}.{member}"] = _parameters(value) if inspect.isroutine(value) else []
    return members


def _parameters(function):
    """As in ["model", "steps=4", "*quiet=False"], where a star marks a keyword."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # A cached property, or a protocol.
        return []
    described = []
    for parameter in parameters:
        star = "*" * (parameter.kind == parameter.KEYWORD_ONLY)
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            described.append(f"*{parameter.kind.description}=")
        elif parameter.default is parameter.empty:
            described.append(star + parameter.name)
        else:
            default = repr(parameter.default) if isinstance(parameter.default, PLAIN) else "..."
            described.append(f"{star}{parameter.name}={default}")
    return described


def _routes(router):
    from fastapi import FastAPI

    holder = FastAPI()
    holder.include_router(router)
    return [(path, [method.upper() for method in methods]) for path, methods in holder.openapi()["paths"].items()]


if __name__ == "__main__":
    recorded = json.loads(RECORD.read_text())
    added = {f"python {member}" for member in sys.argv[1:]}
    described = describe({*recorded, *added})
    if unknown := added - described.keys():
        sys.exit(f"There is no {', '.join(sorted(unknown))}.")
    if broken := list(breaks(recorded, described)):
        sys.exit("\n".join(broken))
    lines = (f"{json.dumps(name)}: {json.dumps(parameters)}" for name, parameters in described.items())
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
