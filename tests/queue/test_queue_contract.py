"""What every Queue promises."""

import random

import numpy as np
import pytest
import tiny

import treadle
from treadle import TreadleError, Turn


@pytest.fixture(params=["sqlite"])
def queue(request, tmp_path):
    queue = treadle.SqliteQueue(tmp_path / "queue.sqlite")
    yield queue
    queue.close()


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
    }
    sent = tiny.trajectory("it's a/group", **details)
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
