"""A fault of a grader is never a score, an update, a flat group or a reason to end well."""

from collections import Counter, defaultdict

import pytest
import runs
import tiny
import torch
from safetensors.torch import load_file

import treadle
from treadle import Task, TreadleError
from treadle.evaluation.evaluating import Evaluation
from treadle.run.best import merits
from treadle.run.folder import RunFolder


class Judge:
    """Its rewards are negative, so a failure that counted as 0 would be the best. `down` takes a step and a row."""

    def __init__(self, down=lambda step, row: False, score=lambda step, text: -1 - sum(text.encode()) % 5):
        self.down, self.score = down, score

    def __call__(self, completions, answer, trainer_state):
        if self.down(trainer_state.global_step, int(answer[0])):
            raise ConnectionError("the judge is down")
        return [self.score(trainer_state.global_step, text) for text in completions]


def evaluated(run_config, judge, **settings):
    data = run_config["data"] | {"eval": {"dev": run_config["data"]["train"] + "@[:4]"}}
    return run_config | {"data": data, "eval": {"every": 1, "reward": judge, **settings}}


def scores(out):
    return [(line["step"], line.get("eval/dev/score")) for line in RunFolder(out).metrics.read() if "time/eval" in line]


def test_the_first_evaluation_is_measured_again(run_config):
    judge = Judge(down=lambda step, row: True, score=lambda step, text: -2)
    config = evaluated(run_config, judge) | {"steps": 1}
    with pytest.raises(TreadleError, match=r"evaluation of step 0 failed.*the judge is down"):
        treadle.train(config)
    assert scores(config["out"]) == []
    calls = Counter()
    judge.down = lambda step, row: calls.update([row]) or calls[row] == 1  # Each row fails once more.
    assert scores(treadle.train(config).path) == [(0, -2), (1, -2)]


def test_a_later_outage_is_not_the_best_uses_no_patience_and_does_not_end_well(run_config, caplog):
    judge = Judge(down=lambda step, row: step > 2 or (step == 2 and row > 0), score=lambda step, text: step - 9)
    config = evaluated(run_config, judge, patience=1) | {"checkpoint": {"best": "dev", "keep": 1}}
    with pytest.raises(TreadleError, match="evaluation of step 4 failed"):
        treadle.train(config)
    assert scores(config["out"]) == [(0, -9), (1, -8), (2, None), (3, None)]
    assert RunFolder(config["out"]).checkpoint_steps() == [1, 4]
    assert "3 of its 4 episodes were not graded" in caplog.text
    judge.down = lambda step, row: False
    assert scores(treadle.train(config).path)[-1] == (4, -5)


def test_a_few_failures_leave_a_score_with_a_wider_interval():
    def summary(rewards, max_failures=0.02):
        results = [(Task(f"q{row}", row=row), [tiny.trajectory(reward=each)]) for row, each in enumerate(rewards)]
        return Evaluation({"dev": results}, 1.0, max_failures=max_failures).summary("dev")

    graded = [-1.0, -3.0] * 49
    whole, few, many = summary(graded), summary(graded + [None] * 2), summary(graded + [None] * 3)
    assert whole["score"] == few["score"] == summary(graded + [None] * 3, 0.1)["score"] == -2
    assert few["score_low"] == pytest.approx(0.98 * whole["score_low"] + 0.02 * -3)
    assert few["score_high"] == pytest.approx(0.98 * whole["score_high"] + 0.02 * -1)
    assert many == {"episodes": 101, "failures": 3, "truncated": 0}


def test_pass_at_k_counts_no_failure_as_a_miss():
    group = [tiny.trajectory(episode=at, reward=reward) for at, reward in enumerate([1.0, 0.0, None, None])]
    summary = Evaluation({"dev": [(Task("q"), group)]}, 1.0, max_failures=0.5).summary("dev")
    assert [summary.get(f"pass@{k}") for k in (1, 2, 4)] == [0.5, 1, None]


@pytest.mark.parametrize("never_graded", [0, 1])
def test_an_outage_that_an_earlier_release_logged_as_0_is_no_merit(run_config, never_graded):
    lines = [
        {"step": step, "eval/dev/score": score, "eval/dev/episodes": 4, "eval/dev/failures": failures}
        for step, score, failures in [(0, 0, 4), (1, -2, never_graded), (2, -1, 3), (3, -3, never_graded)]
    ]
    config = treadle.load_config(evaluated(run_config, Judge()))
    assert merits(config, lines) == {1: -2, 3: -3} and merits(config, lines[:1]) == {}


def test_evaluate_refuses_a_set_that_was_graded_in_part(tiny_folder):
    rows = [{"prompt": f"q{row}", "answer": row} for row in range(4)]
    with pytest.raises(TreadleError, match=r"1 of its 4 episodes.*eval.max_failures"):
        treadle.evaluate(tiny_folder, rows, Judge(down=lambda step, row: row == 0), max_tokens=2)


def test_a_step_with_no_grade_moves_no_weight(run_config):
    changes = {"reward": Judge(down=lambda step, row: step == 1), "steps": 3, "checkpoint": {"every": 1, "keep": 0}}
    run = treadle.train(run_config | changes)
    first, second, third = (load_file(RunFolder(run.path).checkpoint(n) / "weights.safetensors") for n in (1, 2, 3))
    assert [line["episodes/ungraded"] for line in run.metrics] == [0, 16, 0]
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert not all(torch.equal(second[name], third[name]) for name in third)


def test_dynamic_sampling_replaces_groups_with_no_grade_and_going_back_repeats_that(run_config):
    changes = {"reward": Judge(down=lambda step, row: row < 2), "steps": 3, "checkpoint": {"every": 1, "keep": 0}}
    config = run_config | changes | {"algorithm": {"dynamic_sampling": True}}
    run = treadle.train(config)
    trained = defaultdict(set)
    for record in runs.records(run.path):
        assert (record["dropped"] == "ungraded") == (record["row"] < 2)
        trained[record["step"]].add(record["group"])
    assert [len(trained[step]) for step in (1, 2, 3)] == [4, 4, 4]
    assert any(line["reward/ungraded_groups"] for line in run.metrics[1:])
    before = runs.consumed(run.path)
    assert runs.consumed(treadle.train(config, from_step=1).path) == before


def test_groups_that_were_sampled_ahead_in_an_outage_do_not_stop_the_resume(run_config):
    judge = Judge(down=lambda step, row: True)
    config = run_config | {"reward": judge, "steps": 3}
    config["rollout"]["max_staleness"] = 2
    with pytest.raises(TreadleError, match="No episode of step 1"):
        treadle.train(config)
    judge.down = lambda step, row: False
    assert [line["episodes/ungraded"] for line in treadle.train(config).metrics] == [0, 0, 0]


@pytest.mark.parametrize(("graded", "cause"), [(0, "No episode of step 2"), (1, "groups lacked grades")])
def test_an_outage_under_dynamic_sampling_is_an_error_and_costs_no_prompt(run_config, tmp_path, graded, cause):
    """One high grade in each group would look like flat groups after learning, which end a run well."""
    judge, outage = Judge(), [True]

    def reward(completions, answer, trainer_state):
        if outage and trainer_state.global_step:
            return [1.0] * graded + [None] * (len(completions) - graded)
        return judge(completions, answer, trainer_state)

    config = run_config | {"reward": reward, "steps": 2, "algorithm": {"dynamic_sampling": True}}
    config["rollout"]["max_flat_groups"] = 8
    with pytest.raises(TreadleError, match=cause):
        treadle.train(config)
    outage.clear()
    runs.assert_same_run(treadle.train(config).path, treadle.train(config, {"out": tmp_path / "clean"}).path)
