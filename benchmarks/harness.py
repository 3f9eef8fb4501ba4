"""What the benchmarks share: each contender runs in a process of its own, and reports one JSON line."""

import json
import os
import resource
import subprocess
import sys

QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "TRANSFORMERS_VERBOSITY": "error"}


def measure(script, *arguments, **variables):
    """Runs a script, and returns what it passed to `report`."""
    command = [sys.executable, str(script), *map(str, arguments)]
    environment = os.environ | QUIET | variables
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    result = json.loads(output.splitlines()[-1])
    print(json.dumps(result), file=sys.stderr, flush=True)
    return result


def report(**figures):
    kibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1024 if sys.platform == "darwin" else 1)
    print(json.dumps({"peak_gib": kibibytes / 2**20, **figures}))


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
