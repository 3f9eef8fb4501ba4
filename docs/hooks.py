"""MkDocs hooks. They write the references from the code, and bring in the files that live outside docs/."""

import json
import os
import re
from pathlib import Path

from mkdocs.structure.files import File
from pydantic import BaseModel

import treadle
from treadle.cli import app

ROOT = Path(__file__).parents[1]
FIRST = ("train", "evaluate", "export")


def on_files(files, config):
    for name in ("CHANGELOG.md", "CONTRIBUTING.md"):
        text = (ROOT / name).read_text().replace("](docs/", "](")
        files.append(File.generated(config, name.lower(), content=text))
    for example in filter(Path.is_file, ROOT.glob("examples/**/*.*")):
        if example.suffix != ".pyc":
            files.append(File.generated(config, f"{example.relative_to(ROOT)}.txt", abs_src_path=str(example)))
    return files


def on_page_markdown(text, page, config, files):
    top = os.path.relpath(".", Path(page.file.src_uri).parent)
    text = re.sub(r"\]\((?:\.\./)+(examples/[^)]+)\)", rf"]({top}/\1.txt)", text)
    text = text.replace("](../CONTRIBUTING.md", "](contributing.md").replace("](../CHANGELOG.md", "](changelog.md")
    for mark, write in (("<!-- commands -->", commands), ("<!-- api -->", api)):
        text = text.replace(mark, write()) if mark in text else text
    return text


def commands():
    return "**Commands**" + app.generate_docs().partition("**Commands**")[2]


def api():
    """Of a class, only the members that a release has promised."""
    promised = json.loads((ROOT / "tests/promises/surface.json").read_text())
    parts = []
    for name in sorted(treadle.__all__, key=lambda name: (name not in FIRST, name.lower())):
        members = [key.partition(".")[2] for key in promised if key.startswith(f"python {name}.") and ".__" not in key]
        if isinstance(thing := getattr(treadle, name), type) and issubclass(thing, BaseModel):
            members = list(thing.model_fields)
        parts.append(f"::: treadle.api.{name}\n    options:\n      members: {json.dumps(members or False)}\n")
    return "\n".join(parts)
