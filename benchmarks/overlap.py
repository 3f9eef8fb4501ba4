"""Trained tokens per second, synchronous and asynchronous, with an environment that waits.

    python benchmarks/overlap.py [--steps 10]

SmolLM2-135M-Instruct on the `extract` prompts, 4 prompts x 4 samples, 16 new tokens and a random reward, so that every
row trains. Each episode waits a log-normal time with a median of 1 s and a sigma of 1: one in twenty takes over 5 s.
The whole run counts, from its first step to its last, with the work that was discarded as stale.
"""

import argparse
import asyncio
import random
import tempfile

from harness import measure, print_table, report

WAITS, REWARDS = random.Random(0), random.Random(1)


class Waiting:
    def __init__(self, task):
        self.task, self.seconds = task, WAITS.lognormvariate(0, 1)

    async def reset(self):
        return self.task.prompt

    async def step(self, action):
        import treadle

        await asyncio.sleep(self.seconds)
        return treadle.Step(reward=REWARDS.random())

    async def close(self):
        pass


def run(steps, staleness):
    import treadle

    with tempfile.TemporaryDirectory() as out:
        changes = {
            "out": out,
            "steps": steps,
            "reward": None,
            "environment.use": f"{__file__}:Waiting",
            "data.eval": {},
        }
        changes |= {"rollout.prompts": 4, "rollout.group_size": 4, "rollout.max_staleness": staleness}
        lines = treadle.train("extract", changes | {"optimizer.lr": 1e-5}, quiet=True).metrics
    seconds = sum(line["time/step"] for line in lines)
    stale = lines[-1].get("ledger/dropped/stale", 0) / lines[-1]["ledger/started"]
    report(speed=sum(line["tokens/trained"] for line in lines) / seconds, step=seconds / steps, stale=stale)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--staleness", type=int, help="run only this setting")
    options = parser.parse_args()
    if options.staleness is not None:
        run(options.steps, options.staleness)
    else:
        results = {limit: measure(__file__, "--steps", options.steps, "--staleness", limit) for limit in (0, 2)}
        print_table(
            ["`max_staleness`", "Step", "Trained tokens/s", "Speed-up", "Episodes discarded"],
            [
                [
                    limit,
                    f"{r['step']:.1f} s",
                    f"{r['speed']:.1f}",
                    f"{r['speed'] / results[0]['speed']:.1f}x",
                    f"{r['stale']:.0%}",
                ]
                for limit, r in results.items()
            ],
        )
