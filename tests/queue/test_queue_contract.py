"""What every Queue and every Link promises."""

import random
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import tiny
from tiers import slow

import treadle
from treadle import TreadleError, Turn
from treadle.queue import transfer
from treadle.queue.config import QueueConfig
from treadle.queue.opening import producer_transport, trainer_transport
from treadle.queue.transport import Order, TrainerStatus
from treadle.types import Allowed, TokenSet

CAPACITY = 3
PRODUCER = """
import sys
from pathlib import Path
from treadle.queue.config import QueueConfig
from treadle.queue.opening import producer_transport
from treadle.types import Trajectory

link = producer_transport(QueueConfig.model_validate_json(sys.argv[1]), Path(sys.argv[2]), "model")
link.open_group("g", 2)
version = link.bulletin().version
link.put([Trajectory(tokens=[5, 6], mask=[0, 1], logprobs=[0, -1], versions=[-1, version], group="g", episode=1)])
link.close()
"""


@pytest.fixture(params=["sqlite", slow("transfer_queue")])
def config(request, run_id):
    if request.param == "sqlite":
        return QueueConfig()
    return QueueConfig(
        backend=request.param, address=request.getfixturevalue("transfer_service").address, run_id=run_id
    )


@pytest.fixture
def queue(config, tmp_path):
    """The trainer's end."""
    with (
        closing(treadle.SqliteQueue(tmp_path / "queue.sqlite", CAPACITY)) as record,
        closing(trainer_transport(config, record, "model", group_size=8, temperature=1.0)) as link,
    ):
        yield link


@pytest.fixture
def producer(config, queue, tmp_path):
    with closing(producer_transport(config, tmp_path / "queue.sqlite", "model")) as link:
        yield link


def test_a_trajectory_comes_back_whole(queue):
    details = {
        "turns": (Turn(2, 4, 0.5),),
        "rewards": {"math": 1.0, "judge": None},
        "routes": np.arange(12, dtype=np.uint8).reshape(3, 2, 2),
        "prompt": [{"role": "user", "content": "'); DROP TABLE groups; --"}],
        "completion": "naïve\0",
        "status": "truncated",
        "temperature": 0.7,
        "row": 41,
        "kept": np.array([[2, 7], [2, 9]], np.int32),
        "allowed": Allowed.of([(2, TokenSet.of([7, 9, 200])), (3, None)]),
    }
    sent = replace(tiny.trajectory("it's a/group"), **details)
    queue.open_group(sent.group, 1)
    queue.put([sent])
    ((got,),) = queue.take(1, step=1)
    np.testing.assert_equal(vars(got), vars(sent))


@pytest.mark.parametrize("seed", range(3))
def test_groups_assemble_in_any_order_and_are_taken_once(queue, seed):
    members = [tiny.trajectory(g, e, part=p, parts=e + 1) for g in "abc" for e in range(3) for p in range(e + 1)]
    random.Random(seed).shuffle(members)
    taken = []
    for name in "abc":
        queue.open_group(name, 3)
    for count, member in enumerate(members, 1):
        assert queue.put([member]) == 1
        for group in queue.take(5, step=count):
            assert [t.key for t in group] == sorted(t.key for t in members if t.group == member.group)
            taken.append(member.group)
    assert sorted(taken) == ["a", "b", "c"]
    assert queue.ledger() == {"started": 9, "trained": 9, "pending": 0}


def test_puts_are_idempotent_by_key(queue):
    for _ in range(2):
        queue.open_group("g", 2)
    assert [queue.put([tiny.trajectory(reward=reward)]) for reward in (1.0, 5.0)] == [1, 0]
    assert queue.take(1, step=1) == []
    assert queue.ledger() == {"started": 2, "trained": 0, "pending": 2}
    queue.put([tiny.trajectory(episode=1, reward=2.0)])
    assert [t.reward for t in queue.take(1, step=1)[0]] == [1.0, 2.0]
    assert queue.put([tiny.trajectory()]) == 0
    assert queue.take(1, step=2) == []


def test_a_trajectory_that_has_no_place_is_refused_with_its_batch(queue):
    queue.open_group("g", 1)
    for stray, message in ((tiny.trajectory("other"), "never opened"), (tiny.trajectory(episode=1), "no place")):
        with pytest.raises(TreadleError, match=message):
            queue.put([tiny.trajectory(), stray])
    assert queue.take(1, step=1) == []


def test_a_group_keeps_its_size(queue, producer):
    for name, end in (("a", queue), ("b", producer)):
        end.open_group(name, 2)
        with pytest.raises(TreadleError, match="opened with 2 episodes, not 3"):
            end.open_group(name, 3)


def test_a_producer_fills_a_group_that_the_trainer_opened(queue, producer):
    queue.open_group("g", 2)
    assert producer.put([tiny.trajectory(episode=episode) for episode in (0, 1, 1)]) == 2
    assert [t.key for t in queue.take(1, step=1)[0]] == ["g/0/0", "g/1/0"]


def test_a_full_queue_holds_producers_back_until_it_is_drained(queue, producer, monkeypatch):
    monkeypatch.setattr(transfer, "BACKLOG_ROWS", 2)
    sent = 0
    while producer.open_group(str(sent), 1):
        sent += producer.put([tiny.trajectory(str(sent))])
        queue.receive()
        assert sent <= CAPACITY + 2
    assert sent >= CAPACITY
    assert not queue.open_group("new", 1)
    assert producer.open_group("0", 1)
    assert [t.group for step in (1, 2) for (t,) in queue.take(9, step)] == [str(n) for n in range(sent)]
    assert producer.open_group(str(sent), 1)


def test_producers_read_the_latest_bulletin(queue, producer):
    assert producer.bulletin() is None
    first = TrainerStatus(restart=1, version=2, weights="/weights", orders=(Order("7.1", 7, (0, 3)),), digest="abc")
    for status in (first, TrainerStatus(restart=1, version=3, finished=True)):
        queue.post(status)
        assert producer.bulletin() == status


def test_another_process_puts(config, queue, tmp_path):
    queue.post(TrainerStatus(restart=0, version=4))
    subprocess.run([sys.executable, "-c", PRODUCER, config.model_dump_json(), tmp_path / "queue.sqlite"], check=True)
    queue.receive()
    queue.put([tiny.trajectory()])
    assert [t.version_range for t in queue.take(1, step=1)[0]] == [(0, 0), (4, 4)]
