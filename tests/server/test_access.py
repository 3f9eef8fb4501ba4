"""Other accounts, web pages, proxies and revoked keys get nothing."""

import contextlib
import os
import socket
import stat
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
import servers
import tiny

import treadle
from treadle import AdamStep, TreadleError
from treadle.runtime import loopback
from treadle.server.keys import Keys


@pytest.fixture(scope="module")
def server(tiny_folder, tmp_path_factory):
    with servers.in_thread(tiny_folder, tmp_path_factory.mktemp("state"), limits={"body_mb": 0.5, "rows": 3}) as served:
        yield served


def status(server, route="/v1/models", key="any", **headers):
    return httpx.get(server.url + route, headers={"x-api-key": key} | headers, trust_env=False).status_code


def test_another_host_or_another_sites_page_is_refused(server):
    hosts = {"localhost:9": 200, "[::1]:9": 200, "example.test": 403, "127.0.0.1.example.test": 403, "a@localhost": 403}
    assert {host: status(server, host=host) for host in hosts} == hosts
    origins = {server.url: 200, "http://example.test": 403, "http://127.0.0.1:9": 403, "null": 403}
    assert {origin: status(server, origin=origin) for origin in origins} == origins
    assert status(server, "/metrics", host="example.test") == 403


def test_another_account_or_a_proxy_needs_an_issued_key(server, monkeypatch):
    key = Keys(server.service.spill.parent).issue("colleague")
    assert (status(server), status(server, **{"x-forwarded-for": "127.0.0.1"})) == (200, 401)
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)  # To the server, this test's sockets are now another account's.
    assert [status(server, route) for route in ("/v1/models", "/metrics", "/health")] == [401, 401, 200]
    assert [status(server, route, key) for route in ("/v1/models", "/metrics")] == [200, 200]


@pytest.mark.skipif(sys.platform != "linux", reason="The quick look-up is Linux's.")
def test_the_kernel_and_the_plain_twin_agree_on_who_is_connected():
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as client:
        ends = client.getsockname(), listener.getsockname()
        assert loopback.owner_by_kernel(*ends) == os.geteuid() and loopback.held_by_own_process(*ends)
        client.close()
        assert not loopback.is_own_account(*ends) and not loopback.held_by_own_process(*ends)


def test_a_revoked_key_stays_revoked_when_older_keys_are_restored(server):
    keys, file = Keys(server.service.spill.parent), server.service.spill.parent / "keys.json"
    key, kept = keys.issue("gone"), keys.issue("stays")
    backup = file.read_bytes()
    keys.revoke("gone")
    file.write_bytes(backup)
    assert [status(server, key=each) for each in (key, kept, keys.issue("gone"))] == [401, 200, 200]


@pytest.mark.parametrize("shared", [False, True])
def test_the_state_is_its_owners_alone(tmp_path, shared):
    (state := tmp_path / "state").mkdir()
    state.chmod(0o755)
    if shared:
        (state / "notes.txt").touch()
    Keys(state).issue("me")
    modes = [stat.S_IMODE((state / name).stat().st_mode) for name in ("", "keys.json", "checkpoints")]
    assert modes == [0o755 if shared else 0o700, 0o600, 0o700]


def test_a_key_goes_neither_to_a_proxy_nor_along_a_redirect(server, monkeypatch):
    asked = []

    class Redirecting(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.path)
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(307)
            self.send_header("location", f"{server.url}/treadle/v1/sessions")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Redirecting) as other:
        threading.Thread(target=other.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{other.server_port}"
        monkeypatch.setenv("http_proxy", url)
        monkeypatch.setenv("no_proxy", "")
        treadle.Connection(server.url, server.model, "tml-a").close()
        assert asked == []
        with pytest.raises(TreadleError, match="307"):
            treadle.Connection(url, server.model, "tml-a")
        other.shutdown()


ROW = tiny.row([5, 6, 7], [8, 9, 10])


@pytest.mark.parametrize(("rows", "code"), [([ROW] * 4, "400"), ([tiny.row([5] * 100_000, [6])], "413")])
def test_an_update_fails_after_any_failed_pass_and_drops_the_half_batch(server, rows, code):
    def loss(scores):
        return -scores.logprobs.sum(), {}

    with contextlib.closing(treadle.Connection(server.url, server.model, "tml-a")) as connection:
        learner = treadle.RemoteLearner(connection)
        learner.forward_backward([ROW], loss)
        whole = learner.optim_step(AdamStep(lr=0))
        learner.forward_backward([ROW], loss)
        with pytest.raises(TreadleError, match=code):
            learner.forward_backward(rows, loss)
        with pytest.raises(TreadleError, match="No update was made"):
            learner.optim_step(AdamStep(lr=0.1))
        learner.forward_backward([ROW], loss)
        assert learner.optim_step(AdamStep(lr=0)) == pytest.approx(whole)
