"""What is particular to TransferQueue. test_queue_contract.py has the rest."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import runs
import tiny
import torch
from tensordict import TensorDict

import treadle
from treadle import Trajectory, TreadleError
from treadle.queue import transfer, transfer_client
from treadle.queue import transfer_service as service_module
from treadle.queue.artifact import write_artifact
from treadle.queue.store import RunStore
from treadle.queue.transport import TrainerStatus
from treadle.runtime import zmq_gate

pytestmark = pytest.mark.slow


@pytest.fixture
def record(tmp_path):
    with closing(treadle.SqliteQueue(tmp_path / "queue.sqlite")) as queue:
        yield queue


@pytest.fixture
def trainer(attach, record):
    return attach(record=record, group_size=2, temperature=0.5)


@pytest.fixture
def raw(transfer_service):
    with closing(transfer_client.TransferClient(transfer_service.endpoints)) as client:
        yield client


@pytest.fixture
def foreign(run_id):
    """Makes a record with nothing of Treadle's own in it."""

    def make(group="g", episode=0, version=0, tag=(), **fields):
        row = write_artifact(tiny.trajectory(group, episode, version=version), run_id, "org/model")
        tags, arrays = ({k: v for k, v in part.items() if "treadle" not in k} for part in (row.tag, row.fields))
        arrays = {name: np.asarray(value) for name, value in (arrays | fields).items() if value is not None}
        return replace(row, tag=tags | dict(tag), fields=arrays)

    return make


@pytest.fixture
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)


def put_fields(raw, row, **fields):
    """Writes fields and no tag, as `kv_put` can."""
    rows = raw._rows(row.partition, [row.key], create=True)
    raw._call(raw._client.storage_manager.put_data(TensorDict(fields, batch_size=1), rows))


def keys_left(raw, row):
    return list(raw.tags(row.partition)[row.partition])


def test_rows_of_every_version_arrive_with_all_their_fields(trainer, raw, foreign):
    routes = np.ones((3, 2, 2), np.int16)
    raw.put([foreign(rewards=None), foreign(version=1), foreign(episode=1, routed_experts=routes)])
    raw.put([foreign(episode=1, version=1, loss_mask=None, prompt_token_ids=np.array([5], np.int32))])
    got = [(t.key, t.reward, t.routes is not None, len(t.tokens)) for group in trainer.take(9, 1) for t in group]
    assert got == [
        ("v0/g/0/0", None, False, 4),
        ("v0/g/1/0", 1.0, True, 4),
        ("v1/g/0/0", 1.0, False, 4),
        ("v1/g/1/0", 1.0, False, 3),
    ]
    assert keys_left(raw, foreign()) == keys_left(raw, foreign(version=1)) == []


def test_another_runs_rows_in_the_same_partition_are_left_alone(trainer, raw, foreign, run_id):
    theirs = replace(foreign(tag={"run_id": f"{run_id}-1"}), key="theirs")
    raw.put([theirs, foreign(episode=1)])
    trainer.receive()
    assert keys_left(raw, theirs) == ["theirs"]
    assert trainer.take(1, step=1) == []


def test_bad_records_fill_their_slots_or_are_set_aside(trainer, raw, foreign, tmp_path, caplog):
    text = foreign("text", 0, response_token_ids=None)
    put_fields(raw, text, response_token_ids=["seven"])
    raw.put([foreign(prompt_token_ids=[5.5, 6.5]), foreign(episode=1), text, foreign("text", 1)])
    raw.put([foreign(episode=2), foreign("lost", tag={"policy_version": "latest"})])
    groups = trainer.take(9, step=1)
    assert [[t.unusable for t in group] for group in groups] == [["invalid", None]] * 2
    assert {(group[1].tokens[0], group[1].temperature) for group in groups} == {(5, 0.5)}
    assert trainer.ledger()["dropped/invalid"] == 2
    errors = " ".join(r["error"] or "" for r in runs.records(tmp_path))
    for reason in ("holds float64", "holds object", "sample_index is 2, in a group of 2", "policy_version is 'latest'"):
        assert reason in errors
        assert reason in caplog.text
    assert keys_left(raw, text) == []


def test_a_good_row_outlives_a_bad_one_that_set_the_partitions_dtype(trainer, raw, foreign):
    bad = foreign(prompt_token_ids=[5.5])
    raw.put([bad])
    raw.put([foreign("h", 0), foreign("h", 1)])
    raw.clear(bad.partition, [bad.key])
    assert [t.status for t in trainer.take(1, step=1)[0]] == ["completed"] * 2


def test_a_row_put_in_several_calls_is_waited_for_but_not_for_ever(trainer, raw, foreign, monkeypatch):
    late, never = foreign(), foreign(episode=1)
    for row in (late, never):
        raw.set_tag(row.partition, row.key, row.tag)
    trainer.receive()
    assert len(keys_left(raw, late)) == 2
    fields = {name: torch.tensor(array)[None] for name, array in late.fields.items()}
    put_fields(raw, late, **fields | {"response_logprobs": fields["response_logprobs"].bfloat16()})
    trainer.receive()
    assert keys_left(raw, late) == [never.key]
    monkeypatch.setattr(transfer, "UNFINISHED_SECONDS", 0)
    ((good, bad),) = trainer.take(1, step=1)
    assert good.logprobs.tolist() == [0, 0, -1, -1]
    assert "has no prompt_token_ids" in bad.error


def test_a_plain_version_belongs_to_the_restart_that_was_running(trainer, record, raw, foreign):
    RunStore(record).roll_back(0)
    before = [foreign("before", episode, version=2) for episode in range(2)]
    RunStore(record).roll_back(1)
    raw.put([*before, *(foreign("after", episode, version=2) for episode in range(2))])
    assert [(t.group, t.restart) for group in trainer.take(9, step=3) for t in group] == [("v2/after", 1)] * 2
    assert trainer.ledger()["dropped/rolled_back"] == 2


@pytest.mark.parametrize("stage", ["admit", "clear"])
def test_a_crash_while_receiving_neither_loses_nor_repeats_a_row(attach, record, trainer, monkeypatch, stage):
    def crash(*_):
        raise TreadleError("crash")

    attach().put([tiny.trajectory(), Trajectory.failed("g", 1, "timeout", "Too slow.")])
    with monkeypatch.context() as patch, pytest.raises(TreadleError, match="crash"):
        patch.setattr(record if stage == "admit" else trainer._client, stage, crash)
        trainer.receive()
    assert [[t.reason for t in group] for group in attach(record=record, group_size=2).take(9, 1)] == [
        ["stop", "timeout"]
    ]
    assert trainer.take(9, step=2) == []


def test_one_thread_puts_while_another_receives(trainer):
    def produce():
        for name in map(str, range(30)):
            trainer.open_group(name, 1)
            trainer.put([tiny.trajectory(name, reward=float(name))])

    taken = []
    with ThreadPoolExecutor(1) as thread:
        producing = thread.submit(produce)
        while not producing.done():
            taken += trainer.take(99, step=1)
        producing.result()
    assert [(t.group, t.reward) for (t,) in taken + trainer.take(99, step=1)] == [(str(n), n) for n in range(30)]


def test_the_bulletin_is_a_plain_tag_with_a_format(trainer, raw, run_id):
    trainer.post(TrainerStatus(restart=1, version=5, weights="/weights"))
    partition = f"bulletin-{run_id.replace(' ', '%20')}"
    tag = json.loads(json.dumps(raw.tags(partition)[partition]["latest"]))
    assert tag.items() >= {"format": 1, "policy_version": "1.5", "weights": "/weights", "finished": False}.items()
    raw.set_tag(partition, "latest", tag | {"format": 2})
    with pytest.raises(TreadleError, match="Upgrade Treadle"):
        trainer.bulletin()


def test_records_of_a_foreign_producer_train_a_model(transfer_service, run_id, run_config, tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    quiet = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    script = Path(__file__).with_name("foreign_producer.py")
    command = [sys.executable, script, transfer_service.address, run_id, run_config["model"]]
    queue = {"source": "outside", "backend": "transfer_queue", "address": transfer_service.address, "run_id": run_id}
    with subprocess.Popen(command, env=os.environ | quiet | {"TQ_NUM_THREADS": "1"}) as producer:
        try:
            run = treadle.train(run_config, {"steps": 3, "queue": queue | {"deadline": 120}})
            assert producer.wait(60) == 0
        finally:
            producer.kill()
    steps = runs.steps(run)
    assert [line["ledger/dropped/invalid"] for line in steps][:2] == [5, 10]
    assert all(line["gap/mean_abs"] < 1e-4 and line["train/rows"] >= 4 for line in steps)
    good = [r for r in runs.records(run_config["out"]) if r["step"] and r["status"] != "failed"]
    assert len(good) == 3 * 12
    assert all(r["reward"] is not None and set(r["versions"]) <= {-1, r["step"] - 1} for r in good)
    assert {sum(r["mask"]) for r in good} == {0, 1, 6}
    assert {r["row"] for r in good} == {None, 2, 3}


def test_a_local_run_is_the_same_over_transfer_queue(transfer_service, run_id, run_config, tmp_path):
    queue = {"backend": "transfer_queue", "address": transfer_service.address, "run_id": run_id}
    treadle.train(run_config, {"queue": queue})
    treadle.train(run_config, {"out": str(tmp_path / "plain")})
    runs.assert_same_run(run_config["out"], tmp_path / "plain")


def test_a_wrong_address_is_an_error(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "any")
    monkeypatch.setattr(service_module, "FIND_SECONDS", 1)
    monkeypatch.setattr(service_module, "STOP_SECONDS", 1)
    with pytest.raises(TreadleError, match="HOST:PORT"):
        treadle.TransferQueue("run", "model", "auto")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        port = mute.getsockname()[1]
        with pytest.raises(TreadleError, match="gave no answer"):
            treadle.TransferQueue("run", "model", f"127.0.0.1:{port}")
        with pytest.raises(TreadleError, match="cannot use port"):
            service_module.LocalService(port)
    with pytest.raises(TreadleError, match="No TransferQueue was found"):
        treadle.TransferQueue("run", "model", f"127.0.0.1:{port}")


def test_a_missing_extra_names_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "transfer_queue", None)
    with pytest.raises(TreadleError, match=r"pip install '\.\[cluster\]'"):
        treadle.TransferQueue("run", "model")


def family(pid):
    """The processes under one, and the scratch HOME that Ray's have."""
    processes = psutil.Process(pid).children(recursive=True)
    return processes, Path(next(p for p in processes if p.name() == "raylet").environ()["HOME"])


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_ray_stays_on_loopback_with_a_scratch_home(transfer_service):
    processes, home = family(transfer_service.process.pid)
    sockets = [each for process in processes if not ended(process) for each in process.net_connections()]
    assert {end.ip for each in sockets for end in (each.laddr, each.raddr) if end} <= {"127.0.0.1", "::ffff:127.0.0.1"}
    assert len(sockets) > 5
    assert (home / "ray_bootstrap_config.yaml").exists()
    assert home != Path.home()


def test_every_socket_of_the_queue_is_behind_the_gate(transfer_service):
    _, home = family(transfer_service.process.pid)
    ends = [transfer_service.endpoints["controller"], *transfer_service.endpoints["storage"]]
    ports = [port for end in ends for port in end["ports"].values()]
    assert len(ports) >= 3 and all((home / f"queue-{port}").is_socket() for port in ports)
    assert home.stat().st_mode & 0o077 == 0


def test_the_gate_turns_other_accounts_away(monkeypatch):
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socket.create_server(f"{folder}/inner", family=socket.AF_UNIX) as inner,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        threading.Thread(target=zmq_gate.admit, args=(listener, Path(folder, "inner")), daemon=True).start()
        with socket.create_connection(listener.getsockname(), 60) as client, inner.accept()[0] as queue:
            client.sendall(b"a")
            queue.sendall(b"b")
            assert (queue.recv(1), client.recv(1)) == (b"a", b"b")
        other = os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: other)
        with socket.create_connection(listener.getsockname(), 60) as client:
            assert client.recv(1) == b""


@pytest.mark.usefixtures("own_home")
@pytest.mark.parametrize(("stop", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
def test_the_command_leaves_nothing_behind_and_its_clients_get_an_error(stop, status, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with runs.start("queue", "--port", port) as command:
        try:
            assert command.stdout.readline() == f"127.0.0.1:{port}\n"
            processes, home = family(command.pid)
            client = treadle.TransferQueue("run", "model", f"localhost:{port}")
            assert client.put([tiny.trajectory()]) == 1
        finally:
            command.send_signal(stop)
    assert command.returncode == status
    runs.wait_until(lambda: all(map(ended, processes)) and not home.exists(), seconds=30)
    monkeypatch.setattr(transfer_client, "ANSWER_SECONDS", 0.2)
    with closing(client), pytest.raises(TreadleError, match=f"{port} gave no answer"):
        client.bulletin()


@pytest.mark.usefixtures("own_home")
def test_a_private_queue_stops_when_closed_and_the_record_stays(record):
    others = set(psutil.Process().children())
    with closing(treadle.TransferQueue("run", "model", record=record)) as queue:
        queue.open_group("g", 1)
        queue.put([tiny.trajectory()])
        queue.receive()
        (service,) = set(psutil.Process().children()) - others
        processes, home = family(service.pid)
    runs.wait_until(lambda: all(map(ended, processes)) and not home.exists(), seconds=30)
    assert len(record.take(1, step=1)) == 1
