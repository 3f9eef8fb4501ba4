import httpx
import pytest
import runs
import tinker
import tinker_clients as clients
import torch
from tinker import types
from tinker_clients import PROBE, User, batch, encoded, train, trainer_logprobs

from treadle.server import tinker_api
from treadle.server.tinker_api import order, records

served, user = clients.served, clients.user
PROMPT = types.ModelInput.from_ints(PROBE)


def test_no_route_shows_or_changes_the_things_of_another_key(served, user):
    trainer = user.trainer()
    model, session, before = trainer.model_id, trainer.model_id.split(":")[0], trainer_logprobs(trainer)
    path = trainer.save_weights_for_sampler("a").result().path
    sampler = user.create_sampling_client(path).result()._sampling_session_id
    (checkpoint,) = [each for each in served.service.checkpoints._known.values() if each.uri == path]
    other = {"X-API-Key": "tml-other"}
    own = httpx.post(f"{served.url}/api/v1/create_session", json={}, headers=other).json()
    ordered, new = {"model_id": model, "seq_id": 3, "path": "b"}, {"session_id": session, "model_seq_id": 7}
    load, sampling = {"path": path, "optimizer": False}, {"session_id": session, "sampling_session_seq_id": 7}
    draw = {"sampling_session_id": sampler, "seq_id": 0, "prompt": PROMPT.model_dump(), "sampling_params": {}}
    refused = {
        "POST /session_heartbeat": [{"session_id": session}],
        "POST /sessions/{session_id}/finish": [{}],
        "POST /retrieve_future": [{"request_id": f"{model}:1"}],
        "POST /cancel_future": [{"request_id": f"{model}:1"}],
        "POST /create_model": [new | {"lora_config": {"rank": 1}}],
        "POST /load_weights": [new | load, new | load | own],
        "POST /get_info": [{"model_id": model}],
        "POST /forward_backward": [encoded(model, 3, batch())],
        "POST /optim_step": [ordered],
        "POST /save_weights": [ordered],
        "POST /save_weights_external": [ordered],
        "POST /save_weights_for_sampler": [ordered, ordered | {"sampling_session_seq_id": 7}],
        "POST /create_sampling_session": [sampling, sampling | own | {"model_path": path}],
        "POST /asample": [draw],
        "POST /weights_info": [{"tinker_path": path}],
        "GET /samplers/{sampler_id}": [None],
        "GET /sessions/{session_id}": [None],
        "GET /training_runs/{run_id}": [None],
        "GET /training_runs/{run_id}/checkpoints": [None],
        f"DELETE {records.CHECKPOINT}": [None],
        f"PUT {records.CHECKPOINT}/ttl": [{"ttl_seconds": 1}],
        f"GET {records.CHECKPOINT}/external_weights_urls": [None],
        "GET /files/{id}/{file}": [None],
    }
    harmless = [
        *(f"POST /{name}" for name in ("client/config", "client/dynamic_config", "telemetry", "create_session")),
        *(f"GET /{name}" for name in ("get_server_capabilities", "auth/apikey/me")),
        *(f"GET /{name}" for name in ("sessions", "training_runs", "checkpoints")),
    ]
    unsupported = [f"{method} /{{route}}" for method in ("GET", "POST", "PUT", "DELETE")]
    routes = [route for part in tinker_api.PARTS for route in part.routes]
    assert {f"{m} {each.path_format}" for each in routes for m in each.methods} == {*refused, *harmless, *unsupported}
    names = {"session_id": session, "sampler_id": sampler, "run_id": model, "kind": "sampler_weights", "name": "a"}
    names |= {"id": checkpoint.id, "file": "adapter_config.json", "route": "copy_weights"}

    def call(route, body, headers):
        method, url = route.format(**names).split()
        content = {"content": body} if isinstance(body, bytes) else {"json": body}
        return httpx.request(method, f"{served.url}/api/v1{url}", headers=headers, **content)

    for route, bodies in (refused | {route: [{}] for route in harmless + unsupported}).items():
        for body in bodies:
            assert call(route, body, {}).status_code == (404 if "/files/" in route else 401), route
            reply = call(route, body, other)
            if route in harmless:
                assert reply.status_code == 200 and session not in reply.text, route
            elif route in unsupported:
                assert reply.status_code == 400, route
            elif reply.status_code == 200:  # Into the other key's own session, where it fails as a future.
                assert "has no checkpoint" in call("POST /retrieve_future", reply.json(), other).json()["error"]
            else:
                assert reply.status_code == (410 if "heartbeat" in route else 404), route
    assert trainer_logprobs(trainer) == before
    (kept,) = user.rest.list_user_checkpoints().result().checkpoints
    assert (kept.tinker_path, kept.expires_at) == (path, None)


def test_limits_are_refused_without_retries(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(order, "GAP_SECONDS", 0.01)
    limits = {"adapters": 2, "rank": 8, "queue": 2, "body_mb": 0.05, "sessions": 1, "checkpoints": 1}
    with clients.serving(tiny_folder, tmp_path, limits=limits) as served, User(served) as user:
        trainer = user.trainer()

        def refused(words, call):
            with pytest.raises(tinker.TinkerError, match=words):
                call()

        refused("limits.rank", lambda: user.trainer(rank=9))
        stuck = user.trainer().model_id
        refused("limits.adapters", user.trainer)
        assert "limits.sessions" in user.post("create_session", {}).text
        trainer.save_state("a").result()
        refused("limits.checkpoints", trainer.save_state("b").result)
        refused("limits.body_mb", trainer.forward_backward(batch(size=500), "cross_entropy").result)
        refused("never arrived", trainer.optim_step(clients.ADAM).result)
        sparse = {"target_tokens": torch.zeros(500, 64, dtype=torch.long), "weights": torch.zeros(500, 64)}
        wide = types.Datum(model_input=types.ModelInput.from_ints([5] * 500), loss_fn_inputs=sparse)
        refused("filled in", trainer.forward([wide], "cross_entropy").result)

        waiting = [user.post("forward_backward", encoded(stuck, seq_id, batch())) for seq_id in (2, 3)]
        refused("limits.queue", trainer.optim_step(clients.ADAM).result)
        assert "limits.queue" in user.collect(user.post("forward_backward", encoded(stuck, 1, batch()))).text
        assert {user.collect(each).headers["content-type"] for each in waiting} == {"application/x-protobuf"}
        assert train(trainer, 0)[0][1] > 0


def test_closing_or_silence_frees_everything(tiny_folder, tmp_path):
    with clients.serving(tiny_folder, tmp_path) as served:
        service = served.service
        with User(served) as user:
            user.trainer().save_weights_and_get_sampling_client().result()
            assert len(service.policies.live) == len(service.snapshots.live) == 1
        assert not (service.policies.live or service.snapshots.live or service.sessions)

        session = user.post("create_session", {}).json()
        user.collect(user.post("create_model", session | {"model_seq_id": 0, "lora_config": {"rank": 1}}))
        (policy,) = service.policies.live.values()
        policy.session.last_seen -= 2 * service.config.session_seconds
        runs.wait_until(lambda: not service.policies.live)
        assert (policy.session.held, user.post("session_heartbeat", session).status_code) == ({}, 410)
