import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import treadle
from treadle.algorithms.losses import LOSSES
from treadle.config.keys import config_keys, general
from treadle.model.families.table import FAMILIES
from treadle.recipes import recipe_names
from treadle.server.config import ServerConfig

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor


def test_every_recipe_and_server_key_is_listed():
    recipes, server = ((ROOT / "docs" / name).read_text() for name in ("configuration.md", "server.md"))
    assert [name for name in recipe_names() if f"| `{name}` |" not in recipes] == []
    own = [
        key
        for key, _ in config_keys(ServerConfig)
        if not key.startswith(("chat.", "engine.", "learner.", "vllm.", "cluster."))
    ]
    assert [key for key in own if f"| `{key}` |" not in server] == []


def test_every_loss_and_family_is_listed():
    keys, algorithms, models = (
        (ROOT / f"docs/{name}.md").read_text() for name in ("configuration", "algorithms", "models")
    )
    described = next(line for line in keys.splitlines() if line.startswith("| `algorithm.loss`"))
    assert [name for name in LOSSES if f"`{name}`" not in described or f"| `{name}` |" not in algorithms] == []
    assert [name for name in FAMILIES if f"`{name}`" not in models] == []


def test_every_example_and_benchmark_is_listed_and_a_test_runs_every_example():
    docs = "".join(page.read_text() for page in PAGES)
    tests = "".join(path.read_text() for path in ROOT.glob("tests/*/**/*.py"))
    examples = list(ROOT.glob("examples/*.py"))
    benchmarks = [
        path for path in ROOT.glob("benchmarks/*.py") if path.stem not in ("harness", "gpu_step", "model_shapes")
    ]
    assert [path for path in examples + benchmarks if f"{path.parent.name}/{path.name}" not in docs] == []
    assert examples and [path for path in examples if not re.search(rf'["/]{path.name}"', tests)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_key_in_a_pages_toml_exists(page):
    def unknown(table, prefix=""):
        for name, value in table.items():
            if general(key := prefix + name) not in keys:
                yield from unknown(value, f"{key}.") if isinstance(value, dict) else [key]

    keys = {key for model in (treadle.Config, ServerConfig) for key, _ in config_keys(model)}
    for block in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL):
        alternatives = all(line.startswith("reward = ") for line in block.splitlines())
        for text in block.splitlines() if alternatives else [block]:
            assert list(unknown(tomllib.loads(text))) == []


def test_every_public_name_that_the_docs_use_exists():
    used = {name for page in PAGES for name in re.findall(r"(?<![\w/-])treadle\.(\w+)", page.read_text())}
    assert used and used <= set(treadle.__all__)


@pytest.mark.slow
def test_the_site_builds_with_every_page_listed_and_every_public_name_described(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path], cwd=ROOT, check=True)
    commands, api = ((tmp_path / f"{name}.html").read_text() for name in ("commands", "api"))
    assert [name for name in treadle.__all__ if f'id="treadle.api.{name}"' not in api] == []
    assert "treadle export" in commands and "--push" in commands
