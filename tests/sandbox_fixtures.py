import functools
import os

import pytest

from treadle.errors import TreadleError
from treadle.sandbox import SandboxConfig, Sandboxes


@functools.cache
def why_unusable():
    try:
        Sandboxes().check()
    except TreadleError as error:
        return str(error)


@pytest.fixture
def bubblewrap():
    """Makes pools of real sandboxes, and checks that the test deleted every one."""
    if reason := why_unusable():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    pools = []

    def make(**settings):
        pools.append(Sandboxes(SandboxConfig(**settings)))
        return pools[-1]

    yield make
    left = sum(pool.created - pool.destroyed for pool in pools)
    for pool in pools:
        pool.close()
    assert left == 0
