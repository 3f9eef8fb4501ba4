"""`treadle queue`."""

import contextlib
import signal

from treadle.errors import TreadleError


def queue(*, port: int | None = None) -> None:
    """Run a TransferQueue on this machine until stopped, and print its address.

    Parameters
    ----------
    port
        The port on 127.0.0.1. The default is any free one.
    """
    from treadle.queue.transfer_service import LocalService

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt), contextlib.closing(LocalService(port)) as service:
            print(service.address, flush=True)
            raise TreadleError(f"Ray stopped by itself, with exit status {service.process.wait()}.")
    finally:
        signal.signal(signal.SIGTERM, previous)
