"""One Ray and TransferQueue for the whole test session. Tests keep apart by run id."""

import functools
import uuid
from contextlib import ExitStack, closing

import pytest


@pytest.fixture(scope="session")
def transfer_service():
    from treadle.queue import transfer
    from treadle.queue.transfer_service import LocalService

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", uuid.uuid4().hex)  # Or Ray would write one into the real home.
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
