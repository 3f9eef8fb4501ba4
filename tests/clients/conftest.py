"""`make test-clients` installs the clients, each in an environment of its own, and runs these with no network."""

import os
import socket
from pathlib import Path

import pytest
import tiny

import treadle


@pytest.fixture(scope="session")
def clients():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "These programs must see only loopback."
    return Path(os.environ["TREADLE_CLIENTS"]).absolute()


@pytest.fixture(scope="session")
def roomy_chat(tmp_path_factory):
    return treadle.Chat(tiny.make_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=500_000))
