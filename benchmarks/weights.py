"""Bytes and seconds for one weight update on a cluster, from two learner ranks to two samplers, beside one process.

python benchmarks/weights.py
"""

import statistics
import time
from contextlib import closing

from treadle import LoraConfig
from treadle.config.cluster import ClusterConfig
from treadle.workers.setup import Setup
from treadle.workers.starting import start_workers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UPDATES = 5


def measure(cluster):
    setup = Setup(model=MODEL, cluster=cluster, lora_rank=16)
    with closing(start_workers(setup, setup.open_chat(), LoraConfig(rank=16))) as workers:
        workers.learner.add_adapter("all weights", LoraConfig(rank=0))
        for label, adapter in (("LoRA, rank 16", "default"), ("all weights", "all weights")):
            seconds = []
            for version in range(UPDATES + 1):
                began = time.perf_counter()
                workers.sampler.update_weights(weights := workers.learner.publish(version, adapter=adapter))
                seconds.append(time.perf_counter() - began)
            size = weights.tensors.size if cluster else sum(tensor.nbytes for tensor in weights.tensors.values())
            where = "cluster" if cluster else "one process"
            print(f"{label:14} {where:12} {size / 2**20:7.1f} MiB  {statistics.median(seconds[1:]):6.3f} s", flush=True)


if __name__ == "__main__":
    measure(None)
    measure(ClusterConfig(learners=2, samplers=2))
