"""The child process behind `read_gym`. It is given a task's name and options, and writes one JSON object."""

import json
import sys
from typing import Any


def generate(name: str, options: dict[str, Any]) -> dict[str, Any]:
    from reasoning_gym.factory import DATASETS, create_dataset

    if name not in DATASETS:
        return {"known": list(DATASETS)}
    try:
        dataset = create_dataset(name, **options)
    except (TypeError, ValueError, AssertionError) as error:
        return {"refusal": str(error)}
    entries = (dataset[index] for index in range(len(dataset)))
    return {"rows": [[entry["question"], entry["answer"] or ""] for entry in entries]}


if __name__ == "__main__":
    reply, sys.stdout = sys.stdout, sys.stderr  # A library's stray print must not spoil the reply.
    json.dump(generate(sys.argv[1], json.loads(sys.argv[2])), reply, default=str)
    reply.flush()
