import json

import pytest


@pytest.fixture
def write(tmp_path):
    """Saves bytes, text or a list of rows (as JSON lines), and returns the file as a source."""

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write
