"""How a cluster's GPUs are split between learners and samplers, and which splits would fit."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from treadle.planning.plan import MemoryPlan, make_plan

MOST_LEARNERS = 1024
MOST_TENSOR_PARALLEL = 16
NODE_CARDS = 8


def describe_split(plan: MemoryPlan) -> Iterator[str]:
    config = plan.job.config
    if not (cluster := config.cluster):
        return
    copies = cluster.learners // cluster.shards
    groups = cluster.expert_parallel
    layout = f"{copies} {'copy' if copies == 1 else 'copies'} of the model over {cluster.shards} ranks"
    if copies > 1:
        layout += " each"
    if groups > 1:
        layout += f", with experts in {groups} groups"
    sampling = 0 if config.vllm.urls else cluster.samplers * config.vllm.tensor_parallel
    total = cluster.learners if cluster.share_gpus else cluster.learners + sampling
    of_them = " of them" if cluster.share_gpus else ""
    yield f"GPUs: {total}. {cluster.learners} train, as {layout}. {sampling}{of_them} sample."
    if fewest := _fewest_learners(plan):
        yield f"The fewest learners that fit, in powers of two, are {fewest['cluster.learners']}."
    if samplers := [process for process in plan.processes if process.cache_tokens]:
        rollout = config.rollout
        job = plan.job
        groups = rollout.prompts * (rollout.max_staleness + 1)
        tokens = groups * (job.prompt + rollout.group_size * (job.row - job.prompt))
        needed = -(-tokens // samplers[0].cache_tokens)
        if needed > cluster.samplers:
            yield f"At their longest, answers wait for room in the cache. {needed} samplers would hold a step's."


def larger_layout(plan: MemoryPlan) -> dict[str, Any]:
    """The changes that give learners and samplers room, as far as more cards can."""
    config = plan.job.config
    change: dict[str, Any] = {}
    if not (config.cluster and plan.place.card):
        return change
    if plan.processes[0].peak > plan.place.most:
        change |= _fewest_learners(plan)
    if any(process.peak > plan.place.most for process in plan.processes[1:2]) and not config.cluster.share_gpus:
        for cards in (2**power for power in range(1, MOST_TENSOR_PARALLEL.bit_length())):
            split = {"vllm.launch": True, "vllm.tensor_parallel": cards}
            if make_plan(plan.job.changed(split), plan.place).processes[1].peak <= plan.place.most:
                return change | split
    return change


def _fewest_learners(plan: MemoryPlan) -> dict[str, Any]:
    cluster = plan.job.config.cluster
    experts = plan.job.shape.arch.experts
    assert cluster is not None
    for learners in (2**power for power in range(MOST_LEARNERS.bit_length())):
        groups = math.gcd(learners, experts or 1, max(cluster.expert_parallel, NODE_CARDS))
        layout = {"learners": learners, "shard_size": cluster.shard_size and learners, "expert_parallel": groups}
        tried = plan.job.config.model_copy(update={"cluster": cluster.model_copy(update=layout)})
        if make_plan(replace(plan.job, config=tried), plan.place).processes[0].peak <= plan.place.most:
            return {
                f"cluster.{key}": value
                for key, value in layout.items()
                if key == "learners" or value != getattr(cluster, key)
            }
    return {}
