import asyncio

import numpy as np
import pytest
import tiny

import treadle
from treadle import TreadleError
from treadle.config.cluster import ClusterConfig
from treadle.learner.packing import pack_rows, share_rows
from treadle.vllm.balancer import Balancer
from treadle.workers.ray.placement import check_room, make_plan


def plan(tensor_parallel=1, **config):
    return make_plan(ClusterConfig(**config), learner_gpus=1, sampler_gpus=tensor_parallel, environments=1)


def test_samplers_take_their_own_gpus_or_those_of_learners_on_their_node():
    assert plan(4, learners=8, samplers=2).total("GPU") == 16
    shared = plan(2, learners=5, samplers=2, share_gpus=True)
    assert shared.total("GPU") == 5 and [slot.borrows for slot in shared.samplers] == [(0, 1), (2, 3)]
    assert all(shared.learners[rank].bundle == slot.bundle for slot in shared.samplers for rank in slot.borrows)


def test_what_is_missing_is_named():
    node = {"CPU": 8, "GPU": 2}
    check_room(plan(learners=2, samplers=2), {"CPU": 16, "GPU": 4}, [node, node])
    with pytest.raises(TreadleError, match="5 GPUs, of which the cluster has 4 free: 1 missing"):
        check_room(plan(learners=3, samplers=2), {"CPU": 16, "GPU": 4}, [node, node])
    with pytest.raises(TreadleError, match="3 GPUs on one node"):
        check_room(plan(3), {"CPU": 16, "GPU": 4}, [node, node])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cluster.samplers": 2, "cluster.share_gpus": True}, "only 1 to share"),
        ({"cluster.learners": 2, "device": "cuda:1"}, "Ray chooses"),
        ({"cluster.learners": 2, "device": "auto", "server": "http://127.0.0.1:1"}, "cluster is the server's"),
        ({"cluster.lerners": 2}, "Did you mean 'cluster.learners'"),
    ],
)
def test_a_contradiction_is_refused(run_config, changes, message):
    with pytest.raises(TreadleError, match=message):
        treadle.load_config(run_config, changes)


def test_ranks_get_even_shares_of_the_tokens_to_compute():
    generator = np.random.default_rng(0)
    rows = [
        tiny.row(tiny.random_tokens(100, group), tiny.random_tokens(int(generator.integers(1, 300)), 9 + 8 * group + i))
        for group in range(12)
        for i in range(8)
    ]
    shares = share_rows(rows, 4)
    computed = [sum(len(pack.tokens) for pack in pack_rows([rows[i] for i in share], 10**6)) for share in shares]
    assert sorted(index for share in shares for index in share) == list(range(len(rows)))
    assert max(computed) < 1.1 * min(computed) and sum(computed) < len(pack_rows(rows, 10**6)[0].tokens) + 3 * 102


def test_a_group_keeps_its_replica_until_that_dies_and_with_none_left_the_call_fails():
    balancer, dead, served = Balancer(2), set(), []

    async def serve(group, replica):
        await asyncio.sleep(0)
        if replica in dead:
            raise ConnectionError("gone")
        served.append((group, replica))

    async def step():
        served.clear()
        await asyncio.gather(*(balancer.run(g, lambda r, g=g: serve(g, r)) for g in range(4) for _ in range(8)))
        return len(served), sorted(set(served))

    assert asyncio.run(step()) == (32, [(0, 0), (1, 1), (2, 0), (3, 1)])
    dead.add(1)
    assert asyncio.run(step()) == (32, [(0, 0), (1, 0), (2, 0), (3, 0)])
    dead.add(0)
    with pytest.raises(TreadleError, match=r"No sampler is left.*gone"):
        asyncio.run(step())
