import re
from pathlib import Path

import pytest

import treadle
from treadle.loop.config_files import config_keys
from treadle.recipes import recipe_names
from treadle.server.config import ServerConfig

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves_and_every_page_is_listed(page):
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor


def test_every_recipe_and_server_key_is_listed():
    recipes, server = ((ROOT / "docs" / name).read_text() for name in ("configuration.md", "server.md"))
    assert [name for name in recipe_names() if f"| `{name}` |" not in recipes] == []
    own = [key for key, _ in config_keys(ServerConfig) if not key.startswith(("chat.", "engine.", "learner.", "vllm.", "cluster."))]
    assert [key for key in own if f"| `{key}` |" not in server] == []


def test_every_public_name_that_the_docs_use_exists():
    used = {name for page in PAGES for name in re.findall(r"(?<![\w/-])treadle\.(\w+)", page.read_text())}
    assert used and used <= set(treadle.__all__)
