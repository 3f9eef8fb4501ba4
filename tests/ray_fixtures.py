"""One Ray and TransferQueue for the whole test session. Tests keep apart by run id."""

import functools
import uuid
from contextlib import ExitStack, closing

import pytest

TOKEN = uuid.uuid4().hex  # Or Ray would write one into the real home. A process reads it only once.


@pytest.fixture(scope="session")
def transfer_service():
    from treadle.queue import transfer
    from treadle.queue.transfer_service import LocalService

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", TOKEN)
        # Finding a queue takes seconds, so it is done once for each address.
        patch.setattr(transfer, "find_service", functools.cache(transfer.find_service))
        with closing(LocalService()) as service:
            yield service


@pytest.fixture
def run_id():
    return f"run {uuid.uuid4().hex}"


@pytest.fixture
def attach(transfer_service, run_id):
    """Opens ends of this test's TransferQueue, and closes them afterwards."""
    from treadle.queue.transfer import TransferQueue

    def open_end(run_id=run_id, **options):
        return stack.enter_context(closing(TransferQueue(run_id, "org/model", transfer_service.address, **options)))

    with ExitStack() as stack:
        yield open_end


@pytest.fixture(scope="module")
def placed(tiny_folder):
    """Two learner ranks and two sampler replicas on a private Ray. Each can hold many learners or samplers."""
    from types import SimpleNamespace

    from treadle.config.cluster import ClusterConfig
    from treadle.workers.ray.session import Cluster
    from treadle.workers.setup import Setup

    config = ClusterConfig(learners=2, samplers=2, bucket_mb=0.01)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", TOKEN)
        with Cluster(Setup(model=tiny_folder, cluster=config, lora_rank=8), environments=False) as cluster:
            from treadle.workers.ray.learner import Ranks
            from treadle.workers.ray.sampler import place_replicas

            ranks = functools.cache(lambda: Ranks(cluster))
            replicas = functools.cache(lambda: place_replicas(cluster, []))
            yield SimpleNamespace(setup=cluster.setup, ranks=ranks, replicas=replicas)
