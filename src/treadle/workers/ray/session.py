"""A connection to Ray, and the placement group that holds a run's workers."""

import logging
import os
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from treadle.config.cluster import ClusterConfig
from treadle.errors import TreadleError
from treadle.queue.transfer_service import (
    QUEUE_CPUS,
    Endpoints,
    LocalService,
    check_installed,
    check_reachable,
    queue_endpoints,
)
from treadle.runtime.environ import DETERMINISTIC
from treadle.runtime.ray_setup import ray_session
from treadle.workers.ray.placement import Placement, Seat, check_room, make_plan
from treadle.workers.setup import Setup

log = logging.getLogger(__name__)

PLACING_SECONDS = 60


class Cluster(ExitStack):
    """Closing it ends every actor that it placed, and Ray too if it is private."""

    def __init__(self, setup: Setup, *, environments: bool) -> None:
        super().__init__()
        check_installed("[cluster]")
        self.setup, self.config = setup, setup.cluster or ClusterConfig()
        self._environments = self.config.environments if environments else 0
        self._variables: dict[str, str] = {}
        try:
            self._connect()
            self._place()
        except BaseException:
            self.close()
            raise

    def actor(self, kind: type, seat: Seat, *, visible_gpus: str | None = None, **options: Any) -> Any:
        import ray
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        variables = self._variables | {"OMP_NUM_THREADS": str(self.config.cpus)}
        variables |= DETERMINISTIC if self.setup.deterministic else {}
        if visible_gpus is not None:
            variables |= {"CUDA_VISIBLE_DEVICES": visible_gpus, "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
        placed: Any = ray.remote(kind).options(
            num_cpus=self.config.cpus,
            num_gpus=seat.gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, seat.bundle),
            runtime_env={"env_vars": variables},
            **options,
        )
        return placed.remote()

    def _connect(self) -> None:
        address = self.config.address or os.environ.get("RAY_ADDRESS")
        if address is None and "ray" in sys.modules and sys.modules["ray"].is_initialized():
            return  # The user's own program has connected.
        if address is None:
            # Ray's CPUs only count workers here. The machine's own are shared out by its scheduler.
            cpus = int(self._plan(gpus=False).total("CPU")) + QUEUE_CPUS
            address = self.enter_context(closing(LocalService(cpus=cpus, queue=bool(self._environments)))).address
            self._variables["HOME"] = os.environ.get("HOME", "/")  # A private Ray has a scratch one.
        elif address != "auto":
            check_reachable(address, f"No Ray cluster was found at {address}", "`ray start --head` starts one.")
        try:
            self.enter_context(ray_session(address))
        except ConnectionError as error:
            raise TreadleError(f"No Ray cluster was found at {address}: {error}") from error

    def _place(self) -> None:
        import ray
        from ray.util import placement_group, remove_placement_group

        gpus = self.setup.device == "cuda" or (self.setup.device == "auto" and "GPU" in ray.cluster_resources())
        if self.config.share_gpus and not gpus:
            log.info("cluster.share_gpus has no effect, since this run uses no GPU.")
        self.setup, self.plan = replace(self.setup, device="cuda" if gpus else "cpu"), self._plan(gpus=gpus)
        starts_queue = self._environments and queue_endpoints(start=False) is None
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        check_room(self.plan, self._free(), nodes, QUEUE_CPUS if starts_queue else 0)
        self.endpoints: Endpoints | None = queue_endpoints(start=True) if self._environments else None
        self._group = placement_group(self.plan.bundles, strategy="PACK")
        self.callback(remove_placement_group, self._group)
        if not self._group.wait(PLACING_SECONDS):
            raise TreadleError(f"The cluster has enough in all, but its nodes have no room for {self.plan.bundles}.")

    def _free(self) -> dict[str, float]:
        """Ray takes a moment to count what a run that has just ended gave back."""
        import ray

        for _ in range(10):
            free = ray.available_resources()
            if all(free.get(name, 0) >= self.plan.total(name) for name in ("CPU", "GPU")):
                break
            time.sleep(0.2)
        return free

    def _plan(self, *, gpus: bool) -> Placement:
        sampler_gpus = 0 if self.setup.vllm.urls else self.setup.vllm.tensor_parallel * gpus
        return make_plan(
            self.config, learner_gpus=int(gpus), sampler_gpus=sampler_gpus, environments=self._environments
        )
