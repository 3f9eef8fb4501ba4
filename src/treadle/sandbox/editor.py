"""The editor tool's work. It is run as source text inside the sandbox, where a path cannot lead to the host."""

# Importing pathlib would slow down every start.
# ruff: noqa: PTH112, PTH103, PTH120, PTH123, PTH208

import json
import os
import sys


def edit(path: str, old: str | None, new: str | None) -> str:
    if new is None:
        if old is not None:
            raise ValueError("Give `new` as well as `old`.")
        return "\n".join(sorted(os.listdir(path))) if os.path.isdir(path) else read(path)
    if old:
        text = read(path)
        count = text.count(old)
        if count != 1:
            raise ValueError(f"`old` must occur once in {path}, and occurs {count} times.")
        new = text.replace(old, new)
    data = new.encode()
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    with open(path, "wb") as file:
        file.write(data)
    return f"Wrote {path}."


def read(path: str) -> str:
    with open(path, encoding="utf-8", newline="") as file:
        return file.read()


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(edit(**json.load(sys.stdin)).encode(errors="replace"))
    except (OSError, ValueError) as error:
        sys.exit(str(error))
