"""Starts or finds a TransferQueue.

Outside a cluster, only a child process talks to Ray, whose driver takes over signals, retries a wrong address for
minutes and ends its process when the cluster dies. The child reports the queue's sockets, which are all a client needs.
"""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from importlib.util import find_spec
from typing import Any

from treadle.errors import TreadleError, missing_extra
from treadle.runtime.ray_setup import LOOPBACK, ray_session

START_SECONDS = 180
FIND_SECONDS = 60
STOP_SECONDS = 10
QUEUE_CPUS = 3

Endpoints = dict[str, Any]
"""Ray's `address`, and the sockets of the `controller` and of each `storage` unit."""


class LocalService:
    """Ray and TransferQueue on loopback. They end when this process does, however it ends."""

    def __init__(self, port: int | None = None, cpus: int | None = None, queue: bool = True) -> None:
        """With `cpus` it has room for a cluster's workers, and without `queue` it is only Ray."""
        if port is not None:
            try:
                socket.create_server((LOOPBACK, port)).close()
            except (OSError, OverflowError) as error:
                raise TreadleError(f"TransferQueue cannot use port {port}: {error}.") from error
        request = {"port": port, "cpus": cpus, "queue": queue}
        what = "Ray" if cpus else "TransferQueue"
        self.process, self.endpoints = _ask_child(request, START_SECONDS, f"{what} did not start")
        self.address: str = self.endpoints["address"]

    def close(self) -> None:
        _stop(self.process)


def find_service(address: str) -> Endpoints:
    failure = f"No TransferQueue was found at {address}"
    check_reachable(address, failure, "`treadle queue` starts one.")
    process, endpoints = _ask_child({"address": address}, FIND_SECONDS, failure)
    _stop(process)
    return endpoints


def check_reachable(address: str, failure: str, remedy: str) -> None:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise TreadleError(f"The address of a Ray cluster or its TransferQueue is HOST:PORT, not {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), FIND_SECONDS).close()
    except OSError as error:
        raise TreadleError(f"{failure}: {error}. {remedy}") from error


def queue_endpoints(*, start: bool) -> Endpoints | None:
    """The endpoints of the TransferQueue in the cluster that this process has joined. One it starts ends with it."""
    import ray

    try:
        controller: Any = ray.get_actor("TransferQueueController", namespace="transfer_queue")
    except ValueError:
        if not start:
            return None
        import transfer_queue

        transfer_queue.init()
        return queue_endpoints(start=False)
    config: Any = ray.get(controller.get_config.remote())
    while config is None:
        time.sleep(0.1)
        config = ray.get(controller.get_config.remote())
    backend = config.backend.storage_backend
    if backend != "SimpleStorage":
        raise TreadleError(f"The TransferQueue stores rows in {backend}, and Treadle reads only SimpleStorage.")
    sockets = [config.controller.zmq_info, *config.backend.SimpleStorage.zmq_info.values()]
    first, *rest = ({"id": each.id, "ip": each.ip, "ports": dict(each.ports)} for each in sockets)
    return {"address": ray.get_runtime_context().gcs_address, "controller": first, "storage": rest}


def end_queue() -> None:
    """Closes the TransferQueue that this process started. Its library would otherwise take it to be there still."""
    import transfer_queue

    transfer_queue.close()


def check_installed(what: str) -> None:
    if not (find_spec("ray") and find_spec("transfer_queue")):
        raise missing_extra(what, "cluster")


def _ask_child(request: dict[str, Any], seconds: float, failure: str) -> tuple[subprocess.Popen[bytes], Endpoints]:
    check_installed("TransferQueue")
    command = [sys.executable, "-P", "-m", __name__, json.dumps(request)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        # In a session of its own, so that Ctrl-C leaves the queue up while the trainer finishes its step.
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, start_new_session=True
        )
        try:
            assert process.stdout is not None
            if not select.select([process.stdout], [], [], seconds)[0]:
                raise TreadleError(f"{failure}: Ray gave no answer in {seconds:g} s.")
            answer = process.stdout.readline()
            if not answer:
                log.seek(0)
                raise TreadleError(f"{failure}: {log.read()[-1500:].strip()}")
            return process, json.loads(answer)
        except BaseException:
            _stop(process)
            raise


def _stop(process: subprocess.Popen[bytes]) -> None:
    for pipe in (process.stdin, process.stdout):
        assert pipe is not None
        pipe.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(STOP_SECONDS)
    if process.returncode != 0:  # It is stuck or was killed, and Ray's agents would linger in its process group.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _serve(address: str | None = None, port: int | None = None, cpus: int | None = None, queue: bool = True) -> None:
    answer = os.fdopen(os.dup(sys.stdout.fileno()), "w", closefd=False)  # Open until any error has been written.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever Ray prints is not the answer.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with ray_session(address, port, cpus) as found:
        endpoints = queue_endpoints(start=address is None) if queue else {"address": found}
        if endpoints is None:
            sys.exit("Ray runs there, but nothing has called transfer_queue.init().")
        print(json.dumps(endpoints), file=answer, flush=True)
        while True:
            time.sleep(0.1)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # The parent writes nothing, so this returns when its end closes.
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(STOP_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)  # The main thread is stuck inside Ray.


if __name__ == "__main__":
    try:
        _serve(**json.loads(sys.argv[1]))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")  # The parent shows it.
