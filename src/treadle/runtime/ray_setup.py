"""Starts or joins Ray so that a local cluster stays on loopback and reports to no one."""

import contextlib
import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treadle.runtime.environ import with_variables

LOOPBACK = "127.0.0.1"
# Ray's CPUs only limit how many actors it places. TransferQueue reserves three, however few the machine has.
FOR_A_QUEUE = {"num_cpus": 4, "object_store_memory": 200 << 20}


@contextlib.contextmanager
def ray_session(address: str | None = None, port: int | None = None, cpus: int | None = None) -> Iterator[str]:
    """Joins the cluster at `address`, or else starts one on `port`, and yields its address.

    One that is started without `cpus` has room for a TransferQueue alone.
    """
    variables = {"RAY_USAGE_STATS_ENABLED": "0"}
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    local = address is None or address.rpartition(":")[0] in (LOOPBACK, "localhost")
    if local:
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Or Ray swaps loopback for the outward address.
        options["_node_ip_address"] = LOOPBACK
    with contextlib.ExitStack() as stack:
        if address is None:
            # Not the usual temporary folder, which on some systems is too long a path for Ray's sockets.
            folder = tempfile.TemporaryDirectory(prefix="treadle-ray-", dir=os.environ.get("RAY_TMPDIR", "/tmp"))
            scratch = stack.enter_context(folder)
            variables |= _scratch_home(scratch) | {"RAY_GCS_SERVER_PORT": str(port or 0)}
            options |= ({"num_cpus": cpus} if cpus else FOR_A_QUEUE) | {
                "include_dashboard": False,
                "_temp_dir": f"{scratch}/r",  # Ray opens its own folder to everybody, so it lies inside a private one.
                "_system_config": {"enable_metrics_collection": False},  # Their port would ask for no token.
                # Only this job's workers run it. Those of a trainer that joins are another job's.
                "runtime_env": {"worker_process_setup_hook": "treadle.runtime.zmq_gate.install"},
            }
        import ray
        from ray._private import ray_constants

        # Ray read that variable when it was imported. Without this it waits for ever at the outward address.
        stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
        if local:
            ray_constants.ENABLE_RAY_CLUSTER = False
        with with_variables(variables):  # Ray's processes inherit it, and pass it to their workers.
            stack.callback(ray.shutdown)
            ray.init(address or "local", **options)
        yield ray.get_runtime_context().gcs_address


def _scratch_home(folder: str) -> dict[str, str]:
    # Without this file in its home, a head node asks cloud metadata addresses where it is, even with statistics off.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n")
    variables = {"HOME": folder, "PYTHONUSERBASE": site.getuserbase()}
    if not os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}:
        # Ray would make its token in the scratch home. The user's other processes look for it in the real one.
        token = Path.home() / ".ray" / "auth_token"
        token.parent.mkdir(mode=0o700, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            token.touch(mode=0o600, exist_ok=False)
            token.write_text(secrets.token_hex(32))
        variables["RAY_AUTH_TOKEN_PATH"] = str(token)
    return variables
