from collections import defaultdict
from statistics import fmean

import pytest
import runs

import treadle
from treadle import TreadleError
from treadle.run.folder import RunFolder


@pytest.fixture
def dynamic(run_config):
    def rare(completion, answer):
        return float(sum(completion.encode()) % 4 == 0)

    return run_config | {"reward": rare, "algorithm": {"dynamic_sampling": True}}


@pytest.mark.parametrize("staleness", [0, 1])
def test_each_flat_group_frees_its_slot(dynamic, staleness):
    run = treadle.train(dynamic, {"rollout.max_staleness": staleness})
    groups = defaultdict(list)
    for record in runs.records(run.path):
        groups[record["group"], record["step"], record["dropped"]].append(record["reward"])
    trained = [(step, len(set(rewards))) for (_, step, _), rewards in groups.items() if step]
    assert sorted(trained) == [(step, 2) for step in range(1, 5) for _ in range(4)]
    flat = [rewards for (_, _, dropped), rewards in groups.items() if dropped == "flat"]
    assert flat and all(len(set(rewards)) == 1 for rewards in flat)
    spent = [name.partition(".")[0] for name, step, dropped in groups if step or dropped == "flat"]
    assert len(spent) == len(set(spent))
    assert [run.metrics[-1][f"ledger/{key}"] for key in ("trained", "dropped/flat")] == [64, 4 * len(flat)]


def test_the_unfiltered_reward_is_logged(dynamic):
    run = treadle.train(dynamic, {"steps": 1, "rollout.group_size": 2})
    records, (line,) = runs.records(run.path), run.metrics
    assert line["reward/mean"] == 0.5 != line["reward/unfiltered_mean"]
    assert line["reward/unfiltered_mean"] == pytest.approx(fmean(record["reward"] for record in records))
    assert line["reward/dropped_groups"] == pytest.approx(fmean(record["dropped"] == "flat" for record in records))


def test_going_back_draws_the_flat_groups_of_abandoned_weights_again(dynamic, tmp_path):
    dynamic["rollout"]["group_size"] = 2
    unbroken = treadle.train(dynamic, {"out": tmp_path / "unbroken"})
    treadle.train(dynamic, {"checkpoint": {"every": 1, "keep": 0}})
    resumed = treadle.train(dynamic, from_step=1)
    runs.assert_same_run(resumed.path, unbroken.path)
    for key in ("reward/unfiltered_mean", "reward/dropped_groups", "ledger/dropped/flat"):
        assert [line[key] for line in resumed.metrics] == [line[key] for line in unbroken.metrics]
    assert not [
        r for r in runs.records(resumed.path) if r["dropped"] == "flat" and not r["restart"] and max(r["versions"]) > 1
    ]


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_run_of_only_flat_groups_stops_with_that_reason(dynamic, staleness):
    changes = {"reward": lambda completion, answer: 0, "rollout.max_flat_groups": 8, "rollout.max_staleness": staleness}
    with pytest.raises(TreadleError, match=r"groups for step 1 were flat.*raise rollout.group_size"):
        treadle.train(dynamic, changes)


@pytest.mark.parametrize("final_reward", [1, 0])
def test_flat_groups_end_a_run_that_has_learned_and_fail_one_that_has_collapsed(
    dynamic, run_config, final_reward, caplog
):
    rare, out = dynamic["reward"], dynamic["out"]

    def reward(completion, answer):
        return final_reward if runs.last_step(out) >= 2 and answer != "0" else rare(completion, answer)

    changes = {"reward": reward, "rollout.max_flat_groups": 12, "data.eval": {"test": run_config["data"]["train"]}}
    if final_reward:
        run = treadle.train(dynamic, changes)
        assert [line["step"] for line in run.metrics if "eval/test/score" in line] == [0, 2]
        assert "Ending at step 2, as these prompts have no more to teach" in caplog.text
        assert treadle.train(dynamic, changes).metrics == run.metrics
    else:
        with pytest.raises(TreadleError, match="groups for step 3 were flat"):
            treadle.train(dynamic, changes)
    assert RunFolder(out).checkpoint_steps() == [2]
    assert {record["step"] for record in runs.records(out)} == {None, 1, 2}
