from collections import Counter, defaultdict

import pytest
import runs

import treadle
from treadle import TreadleError


def mixed_difficulty(completion, answer):
    """Rows 0 and 1 are solved half the time, rows 2 to 4 always, and the others never."""
    return float(sum(completion.encode()) % 2 if int(answer) < 2 else int(answer) < 5)


@pytest.fixture
def adaptive(run_config):
    rollout = {"prompts": 4, "group_size": 8, "max_tokens": 4, "adaptive": True}
    return run_config | {"reward": mixed_difficulty, "steps": 8, "rollout": rollout, "optimizer": {"lr": 1e-4}}


@pytest.mark.parametrize("changes", [{}, {"rollout.max_staleness": 1}, {"algorithm.dynamic_sampling": True}])
def test_samples_go_to_the_prompts_that_give_a_gradient_and_the_ledger_counts_them(adaptive, changes):
    run = treadle.train(adaptive, changes)
    records, groups = runs.records(run.path), defaultdict(list)
    for record in records:
        if record["step"]:
            groups[record["group"], record["row"]].append(record["reward"])
    assert {len(rewards) for rewards in groups.values()} <= {3, 8}
    assert all(len(rewards) == 8 for rewards in groups.values() if len(set(rewards)) > 1)
    assert all(len(rewards) == 3 for (_, row), rewards in groups.items() if row >= 2)
    spent = Counter(record["row"] < 2 for record in records)
    assert spent[True] > spent[False] > 0  # Evenly, a quarter of the rows would get a quarter.
    assert sum(line["adaptive/skipped"] for line in run.metrics) > 0
    assert run.metrics[-1]["ledger/trained"] == sum(map(len, groups.values()))
    if "rollout.max_staleness" not in changes:
        assert run.metrics[-1]["ledger/started"] == len(records)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_resumed_run_makes_the_same_choices_even_without_its_old_tokens(adaptive, tmp_path, deterministic):
    adaptive |= {"deterministic": deterministic, "checkpoint": {"every": 1, "keep": 0}}
    unbroken = treadle.train(adaptive, {"out": tmp_path / "unbroken"})
    treadle.train(adaptive, {"steps": 5, "queue.keep_steps": 1})
    resumed = treadle.train(adaptive)
    later = [[each for each in runs.consumed(run.path) if each[0] > 5] for run in (resumed, unbroken)]
    assert later[0] == later[1] != []
    assert [line["adaptive/skipped"] for line in resumed.metrics] == [m["adaptive/skipped"] for m in unbroken.metrics]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rollout.group_size": 2}, "group_size must be 4"),
        ({"queue.source": "outside"}, "outside producers"),
        ({"algorithm.preset": "ppo"}, "learns from those too"),
    ],
)
def test_it_is_refused_where_it_cannot_work(adaptive, changes, cause):
    with pytest.raises(TreadleError, match=cause):
        treadle.load_config(adaptive, changes)
