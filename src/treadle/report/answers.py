"""An evaluation's answers, as the page shows them."""

import json
from pathlib import Path

from treadle.errors import TreadleError
from treadle.queue.search import prompt_text
from treadle.report.groups import Json

SHOWN = ("completion", "reward", "rewards", "notes", "status", "error", "earlier")


def read_answers(path: Path) -> list[Json]:
    """One entry for each prompt, with all its samples."""
    prompts: dict[tuple[str, int], Json] = {}
    try:
        for line in map(json.loads, path.read_bytes().splitlines()):
            about = {
                "set": line["set"],
                "row": line["row"],
                "prompt": prompt_text(line["prompt"]),
                "gold": line["answer"],
            }
            entry = prompts.setdefault((line["set"], line["row"]), about | {"samples": []})
            entry["samples"].append({key: line.get(key) for key in SHOWN})
    except FileNotFoundError:
        raise TreadleError(f"{path.name} is no longer in the run.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise TreadleError(f"{path} is damaged.") from error
    return list(prompts.values())
