"""How many sampled tokens a score costs, with and without `rollout.adaptive`. It counts, so any machine will do.

A toy model is taught by example to reverse strings of digits, short ones more often than long ones. RL then goes on
from there, on strings of 1 to 12 digits: some it always gets right, some sometimes and some never. Held-out strings
are scored by sampling.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from harness import print_table

import treadle

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tiny

LONGEST, SEEDS = 12, range(3)


def write_rows(path, count, weights=None):
    draw = random.Random(path.name)
    texts = ["".join(draw.choices("0123456789", k=k)) for k in draw.choices(range(1, LONGEST + 1), weights, k=count)]
    path.write_text("".join(json.dumps({"prompt": text, "answer": text[::-1]}) + "\n" for text in texts))
    return str(path)


def taught_model(folder):
    def small_weights(model):
        for name, parameter in model.named_parameters():
            parameter.fill_(1) if "norm" in name else parameter.mul_(0.2)

    model = tiny.make_model(folder / "random", edit=small_weights, hidden_size=64, intermediate_size=128)
    examples = write_rows(folder / "examples.jsonl", 8000, [0.6**length for length in range(LONGEST)])
    settings = {"algorithm.preset": "sft", "rollout.prompts": 32, "lora.rank": 0, "optimizer.lr": 3e-3, "steps": 400}
    run = treadle.train({"model": model, "out": folder / "sft", "data": {"train": examples}}, settings, quiet=True)
    treadle.export(run.path, folder / "taught")
    return folder / "taught"


def curve(config, **settings):
    """Each evaluation's score, and the tokens that had been sampled for training by then."""
    tokens, points = 0, []
    for line in treadle.train(config, settings, quiet=True).metrics:
        tokens += line.get("tokens/sampled", 0)
        points += [(tokens, line["eval/test/score"])] if "eval/test/score" in line else []
    print(json.dumps(points), file=sys.stderr, flush=True)
    return points


def compare(folder, steps):
    config = {
        "model": taught_model(folder),
        "reward": lambda completion, answer: float(completion == answer),
        "data": {
            "train": write_rows(folder / "train.jsonl", 192),
            "eval": {"test": write_rows(folder / "test.jsonl", 600)},
        },
        "rollout": {"prompts": 8, "group_size": 8, "max_tokens": LONGEST + 2},
        "lora": {"rank": 0},
        "optimizer": {"lr": 2e-4},
        "eval": {"every": steps // 5, "temperature": 1.0},
        "checkpoint": {"every": steps},
        "steps": steps,
    }
    curves = {
        adaptive: [
            curve(config, seed=s, out=folder / f"{adaptive}-{s}", **{"rollout.adaptive": adaptive}) for s in SEEDS
        ]
        for adaptive in (False, True)
    }
    rows = [[at * steps // 5] for at in range(6)]
    for own in curves.values():
        for row, points in zip(rows, zip(*own, strict=True), strict=True):
            tokens, scores = zip(*points, strict=True)
            row += [f"{fmean(tokens):,.0f}", f"{fmean(scores):.3f} ({min(scores):.3f} to {max(scores):.3f})"]
    print_table(["Step", "Plain: tokens", "Score", "Adaptive: tokens", "Score"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    with tempfile.TemporaryDirectory() as scratch:
        compare(Path(scratch), parser.parse_args().steps)
