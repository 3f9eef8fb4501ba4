import json
from pathlib import Path

import pytest
import runs
import tiny

import treadle
from treadle import TreadleError
from treadle.evaluation.evaluating import pass_at_k
from treadle.loop.audit import audit_ledger

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("rank", [4, 0])
def test_a_run_learns_and_proves_itself(run_config, rank):
    run = treadle.train(
        run_config, {"steps": 20, "lora.rank": rank, "rollout.group_size": 8, "rollout.temperature": 0.8}
    )
    steps = runs.steps(run)
    assert [line["step"] for line in steps] == list(range(1, 21))
    assert steps[-1]["reward/mean"] > steps[0]["reward/mean"] + 0.2
    assert max(line["gap/mean_abs"] for line in steps) < 1e-4
    assert [steps[-1][f"ledger/{key}"] for key in ("started", "trained", "dropped", "pending")] == [640, 640, 0, 0]
    assert all(set(r["versions"]) == {-1, r["step"] - 1} for r in runs.records(run.path))
    record = json.loads((run.path / "config.json").read_text())
    assert (record["format"], record["config"]["lora"]["rank"], "torch" in record["versions"]) == (1, rank, True)


def test_a_rerun_repeats_and_another_seed_does_not(run_config, tmp_path):
    first, again, other = (
        treadle.train(run_config, {"out": str(tmp_path / name), "seed": seed, "steps": 2, "data.shuffle": False})
        for name, seed in (("first", 0), ("again", 0), ("other", 1))
    )
    runs.assert_same_run(first.path, again.path)
    answers = [{tuple(r["tokens"]) for r in runs.records(run.path)} for run in (first, other)]
    assert len(answers[0]) == 32 and not answers[0] & answers[1]


def test_a_ledger_that_does_not_add_up_stops_the_run():
    with pytest.raises(TreadleError, match="does not add up"):
        audit_ledger({"started": 8, "trained": 4, "dropped/failed": 1, "pending": 2}, trained=4)


def test_an_episode_that_the_queue_loses_on_its_way_to_the_trainer_stops_the_run(run_config, monkeypatch):
    take = treadle.SqliteQueue.take
    monkeypatch.setattr(treadle.SqliteQueue, "take", lambda *arguments: [group[:-1] for group in take(*arguments)])
    with pytest.raises(TreadleError, match="trained on 12 episodes, which the queue's ledger denies"):
        treadle.train(run_config)


def test_a_step_of_flat_groups_still_measures_the_gap(run_config):
    (line,) = treadle.train(run_config | {"reward": lambda completion, answer: 1.0, "steps": 1}).metrics
    assert (line["train/rows"], line["reward/flat_groups"], line["train/grad_norm"]) == (0, 1, 0)
    assert line["gap/mean_abs"] < 1e-4 and line["tokens/computed"] > 0


def test_every_answer_masked_as_cut_off(run_config):
    changes = {"steps": 1, "rollout.max_tokens": 1, "rollout.prompts": 1, "algorithm.mask_truncated": True}
    (line,) = treadle.train(run_config, changes).metrics
    assert (line["ledger/dropped/cut_off"], line["ledger/trained"], line["train/grad_norm"]) == (4, 0, 0)


def test_failures_are_counted_apart_and_each_part_is_logged(run_config, caplog):
    def judge(completion, answer):
        if answer == "1":
            raise ConnectionError("the judge is down")
        return -1.0

    reward = {"judge": {"use": judge, "weight": 2}, "exact": 1}
    (line,) = treadle.train(run_config | {"reward": reward, "steps": 1}, {"data.shuffle": False}).metrics
    assert (line["reward/mean"], line["reward/part/judge"], line["reward/part/exact"]) == (-2, -1, 0)
    assert (line["episodes/ungraded"], line["ledger/dropped/ungraded"], line["ledger/trained"]) == (4, 4, 12)
    assert "the judge is down" in caplog.text


def test_a_reward_that_never_works_stops_the_run_and_costs_no_prompt(run_config, tmp_path):
    file = tmp_path / "reward.py"
    good = file.read_text()
    file.write_text("def letters(completion, answer):\n    return 1 / 0\n")
    with pytest.raises(TreadleError, match=r"step 1 could be graded.*ZeroDivisionError"):
        treadle.train(run_config)
    file.write_text(good)
    clean = treadle.train(run_config, {"out": str(tmp_path / "clean")})
    runs.assert_same_run(treadle.train(run_config).path, clean.path)


def test_the_limit_applies_to_the_ids_that_are_sent(run_config, tmp_path, caplog):
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": {}}}]
    rows = [{"prompt": "x" * 10}, {"prompt": "x" * 18}, {"prompt": "x", "tools": tools}]
    changes = {
        "data.train": tiny.write_lines(tmp_path / "long.jsonl", rows),
        "rollout.max_prompt_tokens": 20,
        "steps": 1,
    }
    with pytest.raises(TreadleError, match=r"long.jsonl, line 2: the prompt is 25 tokens .* Rows over it: 2"):
        treadle.train(run_config, changes)
    assert not Path(run_config["out"]).exists()
    run = treadle.train(run_config, changes | {"rollout.skip_long_prompts": True})
    assert "Leaving out 2 of 3 rows" in caplog.text
    assert {record["row"] for record in runs.records(run.path)} == {0}


def test_evaluation_counts_every_item_and_scores_no_failure(run_config, tmp_path):
    def grade(completion, answer):
        return [1, 1, 1, 1, 1, 1, 0, 0, None, None][int(answer)]

    ten = tiny.write_lines(tmp_path / "ten.jsonl", [{"prompt": f"q{index}", "answer": index} for index in range(10)])
    changes = {"steps": 3, "data.eval": {"all": ten, "few": f"{ten}@[5:7]"}, "engine.max_sequences": 4}
    run = treadle.train(run_config, changes | {"eval.reward": grade, "eval.every": 2})
    evaluations = [line for line in run.metrics if "time/eval" in line]
    assert [line["step"] for line in evaluations] == [0, 2, 3]
    keys = "eval/all/score", "eval/all/episodes", "eval/all/failures", "eval/few/score"
    assert [evaluations[0].get(key) for key in keys] == [None, 10, 2, 0.5]


def test_pass_at_k():
    assert [pass_at_k(4, 1, k) for k in (1, 2, 4)] == [0.25, 0.5, 1.0]
    assert pass_at_k(4, 0, 4) == 0


def test_the_first_error_is_shown_and_the_last_step_is_saved(run_config, monkeypatch, caplog):
    real = treadle.LocalLearner.forward_backward

    def fail_at_step_3(self, *arguments):
        if self.publish().version == 2:
            raise TreadleError("the first error")
        return real(self, *arguments)

    monkeypatch.setattr(treadle.LocalLearner, "forward_backward", fail_at_step_3)
    monkeypatch.setattr(treadle.NativeSampler, "close", lambda self: 1 / 0)
    with pytest.raises(TreadleError, match="the first error"):
        treadle.train(run_config)
    assert "Cleaning up failed: ZeroDivisionError" in caplog.text
    assert [path.name for path in Path(run_config["out"], "checkpoints").iterdir()] == ["step-000002"]
