"""Kills runs at random moments, and makes a long one. It exits with 1 if a promise is broken.

    python benchmarks/soak.py [kills] [steps] [--kills 1000] [--steps 10000]

kills: runs of 100 steps on a tiny random model, in turn synchronous, asynchronous, and an asynchronous mix of two
sources. Each is killed by SIGKILL and started again until it ends. A third of the kills fall on the start-up.
steps: one run with evaluations and checkpoints. Memory and step time are medians of its second and its last tenth.
"""

import argparse
import itertools
import json
import multiprocessing
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from statistics import median

import psutil
from harness import print_table
from server import tiny_model

import treadle
from treadle.queue.records import read_records
from treadle.run.folder import RunFolder

STEPS, PROMPTS, GROUP = 100, 2, 4
FLAT = 1.15

processes = multiprocessing.get_context("forkserver")
MODELS = ["auto.tokenization_auto", "llama.configuration_llama"]
processes.set_forkserver_preload(
    ["treadle.api", "treadle.loop.trainer", "torch._dynamo", *(f"transformers.models.{name}" for name in MODELS)]
)


def length(completion, answer):
    return len(completion) % 3


def base_config(root, rows):
    for name in "ab":
        lines = (json.dumps({"prompt": f"{name} {index}"}) + "\n" for index in range(rows))
        (root / f"{name}.jsonl").write_text("".join(lines))
    return {
        "model": tiny_model(str(root / "model"), 32),
        "device": "cpu",
        "reward": length,
        "data": {"train": str(root / "a.jsonl")},
        "rollout": {"prompts": PROMPTS, "group_size": GROUP, "max_tokens": 4},
        "lora": {"rank": 4},
    }


def train(config, changes):
    import logging

    logging.disable(logging.WARNING)
    treadle.train(config, changes, quiet=True)


def kill_until_done(config, changes, chance):
    metrics, kills = Path(changes["out"], "metrics.jsonl"), 0

    def written():
        return metrics.stat().st_size if metrics.exists() else 0

    while True:
        (process := processes.Process(target=train, args=(config, changes))).start()
        if chance.random() > 1 / 3:
            size = written()
            while process.is_alive() and size >= (size := written()):
                time.sleep(0.002)
            process.join(chance.uniform(0, 0.15))
        else:
            process.join(chance.uniform(0, 0.5))
        if process.exitcode is not None:
            return kills, process.exitcode
        process.kill()
        process.join()
        kills += 1


def each_prompt_once(out, mixed):
    with closing(treadle.SqliteQueue(Path(out, "queue.sqlite"))) as queue:
        trained = [each for record in read_records(queue) if (each := record.to_json())["step"]]
    by_prompt, lines = Counter((each.get("source"), each["row"]) for each in trained), RunFolder(out).metrics.read()
    wanted = [(name, row) for name in "ab" for row in range(STEPS)] if mixed else [(None, n) for n in range(2 * STEPS)]
    every_step = [line["step"] for line in lines] == [*range(1, STEPS + 1)]
    return by_prompt == dict.fromkeys(wanted, GROUP) and every_step and lines[-1]["ledger/trained"] == len(trained)


def kills(root, options):
    config, chance = base_config(root, STEPS * PROMPTS) | {"steps": STEPS}, random.Random(0)
    mix = {name: {"train": f"{root / name}.jsonl@[:{STEPS}]"} for name in "ab"}
    ahead = {"rollout.max_staleness": 2}
    kinds = {
        "Synchronous": (config, {}),
        "Asynchronous": (config, ahead),
        "Mixed": (config | {"data": {}, "mix": mix}, ahead),
    }
    killed, made, sound = Counter(), Counter(), Counter()
    for number, kind in enumerate(itertools.cycle(kinds)):
        if killed.total() >= options.kills:
            break
        own, changes = kinds[kind]
        changes = changes | {"out": str(root / f"run-{number}"), "seed": number, "checkpoint.every": 1 + number % 2}
        count, status = kill_until_done(own, changes, chance)
        killed[kind], made[kind] = killed[kind] + count, made[kind] + 1
        sound[kind] += status == 0 and each_prompt_once(changes["out"], "mix" in own)
        print(kind, dict(killed), dict(sound), file=sys.stderr, flush=True)
    rows = [[kind, killed[kind], made[kind], sound[kind]] for kind in made]
    print_table(["", "Kills", "Runs", "Runs that trained each prompt once"], rows)
    return sound == made


def steps(root, options):
    class Gauge:
        def on_step(self, step, metrics):
            seen.append((time.perf_counter(), psutil.Process().memory_info().rss / 2**20))

    changes = {"out": str(root / "long"), "steps": options.steps, "checkpoint.every": 10, "queue.keep_steps": 100}
    changes |= {"data.eval": {"dev": f"{root / 'b.jsonl'}@[:4]"}, "eval.every": 50, "engine.cache_mb": 8}
    seen, tenth = [], options.steps // 10
    treadle.train(base_config(root, 1000), changes, callbacks=[Gauge()], quiet=True)
    figures = [
        (median(b[0] - a[0] for a, b in itertools.pairwise(part)) * 1000, median(size for _, size in part))
        for part in (seen[tenth : 2 * tenth], seen[-tenth:])
    ]
    names = f"{tenth + 1:,} to {2 * tenth:,}", f"{options.steps - tenth + 1:,} to {options.steps:,}"
    rows = [[name, f"{ms:.1f} ms", f"{size:.0f} MiB"] for name, (ms, size) in zip(names, figures, strict=True)]
    print_table(["Steps", "Step time", "Memory"], rows)
    return all(late < FLAT * early for early, late in zip(*figures, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["kills", "steps"])
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=10_000)
    options, parts = parser.parse_args(), {"kills": kills, "steps": steps}
    with tempfile.TemporaryDirectory() as folder:
        kept = [parts[name](Path(folder), options) for name in options.parts]
    sys.exit(not all(kept))
