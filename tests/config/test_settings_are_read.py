"""No config key is accepted and then ignored."""

import ast
import functools
import typing
from pathlib import Path

from pydantic import BaseModel

import treadle
from treadle.server.config import ServerConfig

ALIASES = "config", "self", "settings"
# Read through getattr or model_dump. Tests of their own show the effect of each.
BY_NAME = {"tracking.tensorboard", "sandbox.memory_mb", "sandbox.processes", "sandbox.output_kb", "sandbox.disk_mb"}
BY_NAME |= {
    f"mix.{key}" for key in ("train", "prompt_column", "answer_column", "system_prompt", "prompt_suffix", "weight")
}
BY_NAME |= {"mix.show_columns", "mix.encoding"}
BY_NAME |= {f"{section}.{key}" for section in ("rollout", "mix") for key in ("choices", "json_schema", "pattern")}


def loads(node):
    """Each `owner.name` that is read, outside validators: checking a value is not using it."""
    if any("validator" in ast.unparse(decorator) for decorator in getattr(node, "decorator_list", ())):
        return
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        yield getattr(node.value, "attr", getattr(node.value, "id", "")).lstrip("_"), node.attr
    for child in ast.iter_child_nodes(node):
        yield from loads(child)


@functools.cache
def modules():
    texts = (path.read_text() for path in Path(treadle.__file__).parent.rglob("*.py"))
    return [(text, set(loads(ast.parse(text)))) for text in texts]


def unread(model, section="config"):
    """A key is read as `section.key`, or as `config.key` and the like in a module that names its class or section."""
    for name, field in model.model_fields.items():
        kinds = typing.get_args(field.annotation) or (field.annotation,)
        if inner := next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None):
            yield from unread(inner, name)
        elif f"{section}.{name}" not in BY_NAME and not any(
            (owner, name) in read
            for text, read in modules()
            for owner in ([section, *ALIASES] if model.__name__ in text or f"config.{section}" in text else [section])
        ):
            yield f"{section}.{name}"


def test_every_config_key_is_read_by_some_code():
    assert [*unread(treadle.Config), *unread(ServerConfig)] == []


def test_a_key_that_only_another_section_reads_is_found():
    class Invented(BaseModel):
        max_turns: int = 1

    assert list(unread(Invented, "checkpoint")) == ["checkpoint.max_turns"]
