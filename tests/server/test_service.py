"""Keys, limits, residency and fairness, through Treadle's own clients."""

import asyncio
import gzip
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import numpy as np
import pytest
import runs
import servers
import tiny
import torch
import zstandard

import treadle
from treadle import AdamStep, SamplingParams, TreadleError
from treadle.client.wire import Create, Draw, Publish, Saved, Score, Update, decode, encode
from treadle.run.targets import find_target
from treadle.server import remote_api
from treadle.server.config import ServerConfig
from treadle.server.fairness import FairGate

ROWS = [tiny.row([5, 6, 7], [8, 9, 10])]


@pytest.fixture
def serve(tiny_folder, tmp_path):
    return lambda **settings: servers.in_thread(tiny_folder, tmp_path / "state", **settings)


def connect(server, key="tml-a"):
    return closing(treadle.Connection(server.url, server.model, key))


def train_once(learner, lr=0.01):
    learner.forward_backward(ROWS, lambda scores: (-scores.logprobs.sum(), {}))
    learner.optim_step(AdamStep(lr=lr))


def draw(sampler, **params):
    return asyncio.run(
        sampler.sample([5, 6], SamplingParams(**{"max_tokens": 5, "seed": 0, "stop_ids": (), **params}))
    )[0]


def gauge(server, name):
    lines = httpx.get(f"{server.url}/metrics").text.splitlines()
    return float(next(line for line in lines if line.startswith(f"treadle_{name} ")).split()[1])


def test_a_run_against_a_server_is_the_run_in_one_process(serve, run_config, tmp_path):
    with serve() as server:
        treadle.train(run_config, {"server": server.url, "device": "auto", "steps": 2})
        run = treadle.train(run_config, {"server": server.url, "device": "auto"})
        assert gauge(server, "sessions") == gauge(server, "adapters") == gauge(server, "snapshots") == 0
    assert max(line["gap/mean_abs"] for line in run.metrics) < 1e-4
    runs.assert_same_run(run.path, treadle.train(run_config, {"out": str(tmp_path / "local")}).path)
    with pytest.raises(TreadleError, match="did not answer"):
        treadle.train(run_config, {"server": server.url, "device": "auto", "steps": 5})


def test_a_run_on_a_server_that_rounds_its_model_keeps_that_base(serve, run_config, tmp_path):
    with serve(quantize="int4") as server:
        run = treadle.train(run_config, {"server": server.url, "device": "auto", "steps": 1}, quiet=True)
        checkpoint = find_target(str(run.path)).checkpoint
        with connect(server) as connection:
            learner = treadle.RemoteLearner(connection)
            learner.load(checkpoint)
            (expected,) = learner.forward(ROWS).logprobs
    merged = tiny.oracle(treadle.export(run.path, tmp_path / "whole", merge=True))
    np.testing.assert_allclose(tiny.oracle_logprobs(merged, ROWS[0].tokens).detach()[3:], expected[3:], atol=1e-4)
    assert [find_target(str(run.path), step).settings["quantize"] for step in (0, 1)] == ["int4", "int4"]
    with pytest.raises(TreadleError, match=r"rounded to int4.*--merge"):
        treadle.export(run.path, tmp_path / "adapter")
    with serve() as server, connect(server) as connection, pytest.raises(TreadleError, match='quantize = "int4"'):
        treadle.RemoteLearner(connection).load(checkpoint)


def test_no_route_reaches_another_keys_things(serve):
    with serve() as server, connect(server) as owner, connect(server, "tml-b") as other:
        policy = treadle.RemoteLearner(owner).publish().tensors.policy
        snapshot = owner.call("publish", Publish(into=None, version=0, policy=policy), str)
        naming_things = {
            "sample": [Draw(snapshot=snapshot, prompt=[5], params=SamplingParams())],
            "publish": [Publish(into=snapshot, version=1), Publish(into=None, version=1, policy=policy)],
            "score": [Score(policy=policy, rows=ROWS)],
            "update": [Update(policy=policy, step=AdamStep())],
        }
        sessions = [server.service.sessions.of(tenant)[0].id for tenant in map(tenant_of(server), ("tml-a", "tml-b"))]
        for route in remote_api.router.routes:
            assert httpx.post(server.url + route.path).status_code == 401
            if "{session_id}" not in route.path:
                continue
            bodies = naming_things.get(route.name, [Saved(weights=b"", optimizer=None, updates=0)])
            # With the owner's session, and then with the intruder's own wherever the owner's things can be named.
            for session in sessions[: 1 + (route.name in naming_things or route.path.count("{") > 1)]:
                for body in bodies:
                    url = server.url + route.path.format(session_id=session, policy_id=policy, snapshot_id=snapshot)
                    assert httpx.post(url, content=encode(body), headers={"x-api-key": "tml-b"}).status_code == 404, url
        assert other.call("heartbeat", None, object) is None and gauge(server, "adapters") == 1


def tenant_of(server):
    from treadle.server.keys import Keys

    return lambda key: Keys(server.service.spill.parent).tenant(key, issued_only=False)


def test_issued_keys_are_demanded_stored_hashed_and_can_be_revoked(serve, command, tiny_folder, tmp_path):
    state = tmp_path / "state"
    hosts = {"::1": False, "localhost": False, "0.0.0.0": True, "box": True}
    assert {host: ServerConfig(model="m", host=host).needs_issued_keys for host in hosts} == hosts
    (tmp_path / "server.toml").write_text("require_keys = true\n")
    assert (
        "needs issued keys" in command("serve", tmp_path / "server.toml", "--model", tiny_folder, "--state", state)[2]
    )
    key = command("issue-key", "team", "--state", state)[1].strip()
    assert key[4:] not in (state / "keys.json").read_text()
    with serve(require_keys=True) as server:
        with connect(server, key) as connection:
            assert draw(treadle.RemoteSampler(connection)).tokens
        command("revoke-key", "team", "--state", state)
        for refused in (key, "tml-any"):
            with pytest.raises(TreadleError, match=r"401.*not issued"):
                connect(server, refused)


def test_limits_are_refused_by_name_and_allocate_nothing(serve):
    limits = {"adapters": 2, "rank": 16, "tokens": 20, "samples": 2, "body_mb": 0.5, "rows": 3, "reply_logprobs": 40}
    with serve(limits=limits) as server, connect(server) as connection:

        def create(rank=4):
            return connection.call("policies", Create(lora={"rank": rank}, seed=0, value_head=False), str)

        with ThreadPoolExecutor(6) as threads:
            attempts = [threads.submit(create) for _ in range(6)]
        assert sum("limits.adapters" in str(attempt.exception()) for attempt in attempts) == 4
        assert gauge(server, "adapters") == 2
        sampler = treadle.RemoteSampler(connection)
        for name, call in (
            ("rank", lambda: create(17)),
            ("tokens", lambda: draw(sampler, max_tokens=19)),
            ("rows", lambda: connection.call("score", Score(policy=None, rows=ROWS * 4), object)),
            ("reply_logprobs", lambda: draw(sampler, top_logprobs=9)),
            ("samples", lambda: draw(sampler, n=3)),
        ):
            with pytest.raises(TreadleError, match=f"400.*limits.{name}"):
                call()
        with pytest.raises(TreadleError, match="16 stop strings"):
            draw(sampler, stop=("x",) * 17)
        for encoding, pack in (("identity", bytes), ("gzip", gzip.compress), ("zstd", zstandard.compress)):
            headers = {"x-api-key": "tml-a", "content-encoding": encoding}
            post = lambda body: httpx.post(f"{server.url}/treadle/v1/sessions", content=pack(body), headers=headers)  # noqa: B023, E731
            assert post(encode(server.model)).status_code == 200
            assert (reply := post(bytes(2**20))).status_code == 413 and "limits.body_mb" in reply.text


def test_a_full_queue_takes_no_more_and_a_client_that_leaves_frees_it(serve):
    async def crowd(server, sampler):
        params = SamplingParams(n=64, max_tokens=500, stop_ids=())
        pending = [asyncio.create_task(sampler.sample([5], params)) for _ in range(3)]
        done, _ = await asyncio.wait(pending, timeout=1)
        await asyncio.to_thread(runs.wait_until, lambda: gauge(server, "unfinished_requests") >= 2)
        assert not done and gauge(server, "unfinished_requests") == 2

    with serve(limits={"queue": 2}, engine={"max_sequences": 1}) as server, connect(server) as connection:
        asyncio.run(crowd(server, sampler := treadle.RemoteSampler(connection)))
        runs.wait_until(lambda: gauge(server, "unfinished_requests") == 0, seconds=10)
        assert draw(sampler).tokens and server.service.sampled_tokens == 5


def test_idle_things_leave_memory_and_come_back_unchanged(serve, tiny_model):
    with serve(idle_seconds=0.3) as server, connect(server) as connection:
        learner, local, sampler = (
            treadle.RemoteLearner(connection),
            treadle.LocalLearner(tiny_model),
            treadle.RemoteSampler(connection),
        )
        train_once(learner)
        sampler.update_weights(learner.publish())
        before = draw(sampler)
        runs.wait_until(lambda: gauge(server, "resident_adapters") == gauge(server, "resident_snapshots") == 0)
        assert draw(sampler) == before
        for each in (learner, local, local):
            train_once(each)
        torch.testing.assert_close(dict(learner.publish().tensors), local.publish().tensors)


def test_publishing_touches_no_disk(serve, tmp_path):
    with serve() as server, connect(server) as connection:
        learner, sampler = treadle.RemoteLearner(connection), treadle.RemoteSampler(connection)
        for version in range(20):
            sampler.update_weights(learner.publish(version))
            assert draw(sampler).versions[0] == version
        assert [path for path in (tmp_path / "state").rglob("*") if path.is_file()] == []


def test_snapshots_in_memory_stay_bounded_however_fast_they_come(serve, monkeypatch):
    monkeypatch.setattr("treadle.server.service.TIDY_SECONDS", 3600)
    with serve(resident_snapshots=2) as server, connect(server) as connection:
        policy = treadle.RemoteLearner(connection).publish().tensors.policy
        first, *_ = [connection.call("publish", Publish(into=None, version=n, policy=policy), str) for n in range(12)]
        assert gauge(server, "resident_snapshots") <= 4
        draw_first = Draw(snapshot=first, prompt=[5], params=SamplingParams(max_tokens=1))
        assert connection.call("sample", draw_first, list[treadle.Sample])[0].versions == [0]


def test_heartbeats_keep_a_session_and_silence_frees_it(serve):
    with serve(session_seconds=1.5) as server, connect(server) as beating:
        learner = treadle.RemoteLearner(beating)
        headers, url = {"x-api-key": "tml-b"}, f"{server.url}/treadle/v1/sessions"
        silent = decode(httpx.post(url, content=encode(server.model), headers=headers).content, dict)
        body = encode(Create(lora={}, seed=0, value_head=False))
        httpx.post(f"{url}/{silent['session']}/policies", content=body, headers=headers).raise_for_status()
        runs.wait_until(lambda: gauge(server, "adapters") == 1)
        train_once(learner)
        assert gauge(server, "sessions") == 1


def test_one_tenants_broken_adapter_does_not_fail_anothers_samples(serve, tiny_model):
    async def together(*samplers):
        params = SamplingParams(max_tokens=50, stop_ids=())
        return await asyncio.gather(*(sampler.sample([5], params) for sampler in samplers), return_exceptions=True)

    with serve() as server, connect(server) as first, connect(server, "tml-b") as second:
        healthy, broken = treadle.RemoteSampler(first), treadle.RemoteSampler(second)
        broken.update_weights(tiny.disturb(treadle.LocalLearner(tiny_model), np.nan).publish())
        for _ in range(2):  # The second time, the cache holds the first one's NaNs.
            error, (sample,) = asyncio.run(together(broken, healthy))
            assert "not finite" in str(error) and np.isfinite(sample.logprobs).all()


def test_a_cache_hit_never_comes_from_another_key(serve):
    with serve() as server, connect(server) as first, connect(server, "tml-b") as second:
        samplers = [treadle.RemoteSampler(connection) for connection in (first, second, first)]
        assert [draw(sampler).cached_tokens for sampler in samplers] == [0, 0, 1]


def test_a_latecomer_does_not_wait_behind_a_flood():
    async def scenario():
        gate, order = FairGate(2), []

        async def request(tenant):
            async with gate.admitted(tenant, 1):
                order.append(tenant)
                await asyncio.sleep(0)

        requests = [asyncio.create_task(request(tenant)) for tenant in "a" * 20 + "bbb"]
        await asyncio.sleep(0)
        requests[10].cancel()
        await asyncio.wait(requests)
        return "".join(order), gate.running

    order, running = asyncio.run(scenario())
    assert order[:9].count("b") == 3 and len(order) == 22 and not running


@pytest.mark.slow
def test_sigterm_lets_a_request_finish_and_a_second_server_cannot_share_the_state(tiny_folder, tmp_path, command):
    with (
        servers.in_process(tiny_folder, tmp_path) as server,
        connect(server) as connection,
        ThreadPoolExecutor() as threads,
    ):
        assert (
            "Another server is using" in command("serve", "--model", tiny_folder, "--state", tmp_path, "--port", 0)[2]
        )
        pending = threads.submit(draw, treadle.RemoteSampler(connection), max_tokens=500)
        runs.wait_until(lambda: gauge(server, "running_sequences") or pending.done())
        server.process.send_signal(signal.SIGTERM)
        assert len(pending.result().tokens) == 500
        assert "Traceback" not in server.process.communicate(timeout=30)[0]
