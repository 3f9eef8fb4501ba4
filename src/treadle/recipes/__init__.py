"""Configs that ship with Treadle, and the small tasks that they train on."""

from pathlib import Path

from treadle.errors import TreadleError

FOLDER = Path(__file__).parent


def recipe_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def find_config(name: str) -> Path:
    """The file called `name`, or else the recipe."""
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    if name not in recipe_names():
        raise TreadleError(f"{name} is neither a file nor a recipe. The recipes are {', '.join(recipe_names())}.")
    return FOLDER / f"{name}.toml"
