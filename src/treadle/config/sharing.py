"""Settings as they may stand in a file that is handed to others."""

import re
from pathlib import Path
from typing import Any

SECRET = re.compile(r"(^|[._])(url|key|token|secret|password|request)($|[._])", re.IGNORECASE)


def without_places(value: Any) -> Any:
    """Leaves out folders, addresses and options that are named like secrets."""
    if isinstance(value, dict):
        return {without_places(key): without_places(each) for key, each in value.items() if not SECRET.search(key)}
    if isinstance(value, list):
        return [*map(without_places, value)]
    if not isinstance(value, str):
        return value
    if Path(value).is_absolute():
        return Path(value).name
    return re.sub(r"https?://\S+", "URL", re.sub(r"(?<=\s)/\S+/", "", value))
