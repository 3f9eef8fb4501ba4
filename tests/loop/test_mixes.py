from collections import Counter

import pytest
import runs
import tiny

import treadle
from treadle import Task, TreadleError
from treadle.rollout.schedule import Schedule


def parity(completion):
    return float(sum(completion.encode()) % 2)


@pytest.fixture
def mixed(run_config, tmp_path, request):
    other = tiny.write_lines(tmp_path / "other.jsonl", [{"text": f"other {row}"} for row in range(3)])
    letters = {"use": f"{request.config.rootpath}/tests/tiny_environments.py:Letters", "options": {"turns": 2}}
    turns = {"train": other, "prompt_column": "text", "environment": letters, "reward": lambda completion: 100}
    return run_config | {"mix": {"plain": {"weight": 3}, "two-turns": turns}}


def test_each_source_has_its_own_rows_reward_environment_share_and_curves(mixed):
    sets = {"two-turns": mixed["mix"]["two-turns"]["train"], "usual": mixed["data"]["train"]}
    run = treadle.train(mixed, {"data.eval": sets | {"own": sets["usual"]}, "eval.rewards.own": lambda text: -1})
    records = runs.records(run.path)
    assert Counter(record["source"] for record in records) == {"plain": 48, "two-turns": 16}
    for record in records:
        is_other = record["source"] == "two-turns"
        assert record["prompt"].startswith("other") == (record["reward"] >= 100) == is_other
    for line in runs.steps(run):
        assert line["mix/two-turns/reward"] >= 100 > line["mix/plain/reward"] and line["mix/plain/groups"] == 3
    scores = run.metrics[-1]
    assert scores["eval/two-turns/score"] >= 100 > scores["eval/usual/score"] >= 0 > scores["eval/own/score"]


def test_a_mix_of_one_source_is_the_plain_run(run_config, tmp_path):
    plain = treadle.train(run_config, {"out": tmp_path / "plain"})
    runs.assert_same_run(treadle.train(run_config, {"mix.only.weight": 2}).path, plain.path)


def test_every_row_of_a_source_comes_once_in_each_of_its_passes():
    tasks = [Task("?", row=row, source=name) for name, rows in (("a", 7), ("b", 1000), ("c", 1)) for row in range(rows)]
    schedule = Schedule(tasks, 0, True, [(7, 1.0), (1000, 2.5), (1, 0.5)])
    drawn = [schedule.task(group_index) for group_index in range(24_000)]
    assert Counter(task.source for task in drawn[:80]) == {"a": 20, "b": 50, "c": 10}
    for name, size in (("a", 7), ("b", 1000)):
        rows = [task.row for task in drawn if task.source == name]
        assert all(sorted(rows[at : at + size]) == [*range(size)] for at in range(0, len(rows) - size, size))


@pytest.mark.parametrize("changes", [{}, {"data.reweight": True}])
def test_it_resumes_exactly(mixed, tmp_path, changes):
    unbroken = treadle.train(mixed, changes | {"out": tmp_path / "unbroken"})
    treadle.train(mixed, changes | {"steps": 2})
    runs.assert_same_run(treadle.train(mixed, changes).path, unbroken.path)


def test_an_asynchronous_mix_resumes_with_each_draw_trained_once(mixed):
    treadle.train(mixed, {"steps": 3, "rollout.max_staleness": 1})
    run = treadle.train(mixed, {"steps": 8, "rollout.max_staleness": 1})
    drawn = Counter((r["source"], r["row"]) for r in runs.records(run.path) if r["step"] and not r["episode"])
    assert [drawn["plain", row] for row in range(8)] == [3] * 8 and drawn.total() == 32


def test_weights_follow_the_pass_rate(run_config):
    mix = {"varied": {"reward": parity}, "solved": {"reward": lambda completion: 1}}
    run = treadle.train(run_config, {"mix": mix, "data.reweight": True, "steps": 12, "optimizer.lr": 1e-5})
    late = Counter(record["source"] for record in runs.records(run.path) if record["step"] > 6)
    assert late["varied"] > 3 * late["solved"] and run.metrics[-1]["mix/solved/reweight"] < 0.3


def test_flags_and_paths_reach_a_source(run_config, tmp_path, command):
    config = runs.write_toml(tmp_path / "mix.toml", run_config | {"mix": {"a-b": {"train": "train.jsonl"}, "c": {}}})
    status, out, _ = command("train", config, "--dry-run", "--mix.a-b.weight", 3, "--mix.a-b.system-prompt", "[Hi]")
    assert status == 0 and "mix.a-b, which has 75%" in out and "s:[Hi]" in out


def test_a_changed_mix_is_another_run(mixed):
    treadle.train(mixed, {"steps": 1})
    with pytest.raises(TreadleError, match=r"mix.plain.weight was 3.0 and is now 1"):
        treadle.train(mixed, {"mix.plain.weight": 1})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mix.plain.wieght": 1}, "Did you mean 'mix.NAME.weight'"),
        ({"mix.a/b.weight": 1}, "a source's name"),
        ({"mix.plain.weight": 0}, "mix.plain.weight"),
        ({"reward": None}, "mix.plain.reward is required"),
        ({"data": {}}, "mix.plain.train is required"),
        ({"eval.rewards.missing": "math"}, "no evaluation set"),
        ({"queue.source": "outside"}, "outside producers"),
    ],
)
def test_bad_mixes_are_named(mixed, changes, cause):
    with pytest.raises(TreadleError, match=cause):
        treadle.load_config(mixed, changes)
