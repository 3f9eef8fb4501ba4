"""What the benchmarks share: each contender runs in a process of its own, and reports one JSON line."""

import json
import os
import resource
import subprocess
import sys

QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "TRANSFORMERS_VERBOSITY": "error"}
END_OF_TURN = "End of turn."


def measure(script, *arguments, **variables):
    """Runs a script, and returns what it passed to `report`."""
    command = [sys.executable, str(script), *map(str, arguments)]
    environment = os.environ | QUIET | variables
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    result = json.loads(output.splitlines()[-1])
    print(json.dumps(result), file=sys.stderr, flush=True)
    return result


def take_turns(script, contenders):
    """Runs a script for each contender, a step of each in turn, so that a change in the machine's pace meets all alike.

    A contender is its arguments and its environment's variables. The script calls `end_turn` between steps.
    """
    waiting, results = {}, {}
    while len(results) < len(contenders):
        for name, (arguments, variables) in contenders.items():
            if name in results:
                continue
            if name in waiting:
                print(file=waiting[name].stdin, flush=True)
            else:
                command = [sys.executable, str(script), *map(str, arguments)]
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                waiting[name] = subprocess.Popen(command, env=os.environ | QUIET | variables, **pipes)
            line = next((line for line in waiting[name].stdout if line.startswith((END_OF_TURN, '{"peak_gib"'))), None)
            if line is None:
                raise SystemExit(f"{name} failed.")
            if not line.startswith(END_OF_TURN):
                waiting[name].wait()
                results[name] = json.loads(line)
                print(name, line, end="", file=sys.stderr, flush=True)
    return {name: results[name] for name in contenders}


def end_turn():
    print(END_OF_TURN, flush=True)
    sys.stdin.readline()


def report(**figures):
    kibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1024 if sys.platform == "darwin" else 1)
    print(json.dumps({"peak_gib": kibibytes / 2**20, **figures}))


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
