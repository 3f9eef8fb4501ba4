"""Times the durable queue beside TransferQueue's own calls, in one run. Use an idle machine.

    python benchmarks/queue.py [--rows 2048] [--repeats 3] [--spread 0.2]

The mean row is 100 prompt tokens, 500 response tokens with their log-probs, and a reward. Needs the `cluster` extra.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from statistics import median

from harness import print_table

PROMPT, RESPONSE, GROUP, BATCH, SINGLES, FULLER = 100, 500, 8, 256, 512, 10


def make_rows(name, count, spread):
    import numpy as np

    from treadle.types import Trajectory

    generator = np.random.default_rng(0)
    lengths = (generator.uniform(1 - spread, 1 + spread, (count, 2)) * [PROMPT, RESPONSE]).round()
    masks = [np.arange(prompt + response) >= prompt for prompt, response in lengths]
    return [
        Trajectory(
            tokens=generator.integers(0, 50_000, len(sampled)),
            mask=sampled,
            logprobs=-generator.random(len(sampled)) * sampled,
            versions=np.where(sampled, 0, -1),
            group=f"{name}-{index // GROUP}",
            episode=index % GROUP,
            reward=1.0,
        )
        for index, sampled in enumerate(masks)
    ]


def in_batches(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


class Durable:
    """Its time includes opening groups, encoding, decoding and marking groups as consumed."""

    def __init__(self, path):
        from treadle.queue.sqlite import SqliteQueue

        self.queue = SqliteQueue(path)

    def prepare(self, batch):
        return batch

    def put(self, batch):
        assert self.queue.admit(batch, GROUP) == len(batch)

    def get(self, batch):
        assert sum(map(len, self.queue.take(len(batch) // GROUP, step=1))) == len(batch)

    def close(self):
        self.queue.close()


class Raw:
    """It is handed ready tensors of the contract's fields, and its time includes neither listing nor clearing."""

    def __init__(self, path):
        import transfer_queue

        self.calls, self.partition = transfer_queue, path.name

    def prepare(self, batch):
        import torch
        from tensordict import TensorDict

        from treadle.queue.artifact import REQUIRED_FIELDS, write_artifact

        def column(rows):
            dense = len(set(map(len, rows))) == 1
            return torch.stack(rows) if dense else torch.nested.as_nested_tensor(rows, layout=torch.jagged)

        records = [write_artifact(row, "run", "model") for row in batch]
        names = (*REQUIRED_FIELDS, "rewards")
        columns = {name: column([torch.tensor(record.fields[name]) for record in records]) for name in names}
        return [r.key for r in records], TensorDict(columns, batch_size=len(batch)), [r.tag for r in records]

    def put(self, batch):
        keys, fields, tags = batch
        self.calls.kv_batch_put(keys, self.partition, fields, tags)

    def get(self, batch):
        assert len(self.calls.kv_batch_get(batch[0], self.partition)) == len(batch[0])

    def close(self):
        self.calls.get_client().clear_partition(self.partition)


def rates(contender, rows, held, spread):
    """Rows a second, in a queue that already holds `held` unconsumed rows."""

    def prepared(name, count, size):
        return [contender.prepare(batch) for batch in in_batches(make_rows(name, count, spread), size)]

    def rate(call, batches, count):
        start = time.perf_counter()
        for batch in batches:
            call(batch)
        return count / (time.perf_counter() - start)

    for batch in prepared("held", held, BATCH):
        contender.put(batch)
    batches, singles = prepared("batch", rows, BATCH), prepared("single", SINGLES, 1)
    return {
        f"Put, {BATCH} rows a call": rate(contender.put, batches, rows),
        f"Get, {BATCH} rows a call": rate(contender.get, batches, rows),
        "Put, row by row": rate(contender.put, singles, SINGLES),
    }


def main():
    from treadle.runtime.ray_setup import ray_session

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=2048, help=f"a multiple of {GROUP}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--spread", type=float, default=0.2, help="how far lengths vary; 0 makes dense batches")
    options = parser.parse_args()
    os.environ["TQ_NUM_THREADS"] = "1"
    measured = defaultdict(lambda: defaultdict(list))
    # In the working folder, as a run would be: the system's temporary folder may be in memory.
    with ray_session(), tempfile.TemporaryDirectory(dir=".") as folder:
        import transfer_queue

        transfer_queue.init()
        for kind in (Durable, Raw):
            with closing(kind(Path(folder, "warm-up"))) as contender:
                rates(contender, BATCH, 0, options.spread)
        for repeat in range(options.repeats):
            for held in (options.rows, FULLER * options.rows):
                for kind in (Durable, Raw):
                    with closing(kind(Path(folder, f"{repeat}-{held}"))) as contender:
                        for call, rate in rates(contender, options.rows, held, options.spread).items():
                            measured[call, held][kind].append(rate)
    table = []
    for (call, held), by_kind in sorted(measured.items()):
        ours, theirs = by_kind[Durable], by_kind[Raw]
        spreads = [f"{median(each):,.0f} ({min(each):,.0f}-{max(each):,.0f})" for each in (ours, theirs)]
        table.append([call, f"{held:,}", *spreads, f"{median(ours) / median(theirs):.1f}x"])
    print_table(["Rows a second", "Rows held", "SqliteQueue", "TransferQueue", "Ratio"], table)


# This file has the name of a standard module, and would hide it from every script in this folder.
sys.path.sort(key=lambda entry: Path(entry).resolve() == Path(__file__).resolve().parent)
if __name__ == "__main__":
    main()
elif __name__ == "queue":
    del sys.modules["queue"]
    __import__("queue")  # The importer hands out whatever it then finds under the name.
