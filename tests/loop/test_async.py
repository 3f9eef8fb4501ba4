from collections import Counter

import pytest
import runs
import tiny_environments

import treadle
from treadle import TreadleError


def with_environment(run_config, name, **options):
    config = {key: value for key, value in run_config.items() if key != "reward"}
    return config | {"environment": {"use": f"{tiny_environments.__file__}:{name}", "options": options}}


def trained_rows(out):
    return Counter(record["row"] for record in runs.records(out) if record["step"] and record["episode"] == 0)


@pytest.mark.parametrize("rank", [4, 0])
def test_stale_rollouts_train_and_the_run_still_proves_itself(run_config, rank, caplog):
    changes = {"steps": 24, "rollout.max_staleness": 2, "rollout.group_size": 8, "lora.rank": rank}
    steps = runs.steps(treadle.train(run_config, changes))
    assert steps[-1]["reward/mean"] > steps[0]["reward/mean"] + 0.15
    assert max(line["staleness/max"] for line in steps) == 2
    assert max(line["gap/mean_abs"] for line in steps) > 1e-2 > 1e-4 > max(line["gap/on_policy"] for line in steps)
    assert "log-probs differ" not in caplog.text
    assert trained_rows(run_config["out"]) == dict.fromkeys(range(8), 12)


def test_a_run_whose_groups_are_all_dropped_stops_with_the_reason(run_config, monkeypatch):
    monkeypatch.setattr(treadle.NativeSampler, "update_weights", lambda self, weights: None)
    monkeypatch.setattr("treadle.loop.trainer.prove_published", lambda *_: None)  # It would stop the run first.
    with pytest.raises(TreadleError, match="dropped as stale 8 times"):
        treadle.train(run_config)


def test_an_environment_and_a_reward_add_up(run_config):
    config = with_environment(run_config, "Letters", turns=3) | {"reward": lambda completion, answer: 10, "steps": 1}
    (line,) = treadle.train(config, {"rollout.max_tokens": 100, "rollout.stop": list("abcdefgh")}).metrics
    records = runs.records(config["out"])
    assert all(10 <= r["reward"] < 20 and r["reward"] == sum(t["reward"] for t in r["turns"]) for r in records)
    assert max(len(record["turns"]) for record in records) == 3 and line["gap/mean_abs"] < 1e-4


@pytest.mark.parametrize(
    ("fault", "limits", "reason"),
    [
        ("raise", {}, "failed"),
        ("hang", {"rollout.timeout": 0.5}, "failed"),
        ("hang", {"queue.deadline": 2}, "deadline"),
    ],
)
def test_one_dead_episode_does_not_hold_up_the_step(run_config, fault, limits, reason):
    config = with_environment(run_config, "OneFaulty", fault=fault, run=run_config["out"])
    last = treadle.train(config, {"steps": 2, **limits}).metrics[-1]
    assert (last[f"ledger/dropped/{reason}"], last["ledger/trained"], last["ledger/pending"]) == (1, 31, 0)


def test_a_dead_sampler_ends_the_run_with_its_own_error(run_config, monkeypatch):
    real, calls = treadle.NativeSampler.sample, iter(range(1000))

    async def die_once(self, prompt, params):
        if next(calls) == 7:
            raise RuntimeError("the original error")
        return await real(self, prompt, params)

    monkeypatch.setattr(treadle.NativeSampler, "sample", die_once)
    with pytest.raises(RuntimeError, match="the original error"):
        treadle.train(run_config)


def test_a_stream_that_ends_says_what_it_expected_and_what_it_got(run_config):
    with pytest.raises(TreadleError, match=r"Step 1 expected 4 groups and got 0.* stuck"):
        treadle.train(with_environment(run_config, "Stuck"), {"queue.deadline": 0.5})


def test_stale_work_is_reported_frees_its_slot_and_is_done_again(run_config):
    config = with_environment(run_config, "SlowRow", out=run_config["out"], row=0)
    changes = {"steps": 8, "rollout.prompts": 1, "rollout.max_staleness": 1, "data.shuffle": False}
    run = treadle.train(config, changes)
    records, last = runs.records(run.path), run.metrics[-1]
    assert all(r["step"] - 1 - min(v for v in r["versions"] if v >= 0) <= 1 for r in records if r["step"])
    assert {(r["row"], r["step"]) for r in records if r["dropped"] == "stale"} >= {(0, None)}
    assert trained_rows(run.path) == dict.fromkeys(range(8), 1)
    assert (last["ledger/trained"], last["ledger/pending"]) == (32, 0)
    assert last["ledger/started"] - 32 == last["ledger/dropped/stale"] > 0


def test_prompts_in_flight_at_a_checkpoint_are_trained_once(run_config, monkeypatch):
    changes = {"steps": 4, "rollout.prompts": 2, "rollout.max_staleness": 2, "checkpoint.every": 2}
    real = treadle.LocalLearner.forward_backward

    def stop_at_step_3(self, *arguments):
        if self.publish().version == 2:
            raise KeyboardInterrupt
        return real(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(treadle.LocalLearner, "forward_backward", stop_at_step_3)
        treadle.train(run_config, changes)
    before = {(r["group"], r["episode"]): r["tokens"] for r in runs.records(run_config["out"])}
    run = treadle.train(run_config, changes)
    assert run.metrics[1]["ledger/pending"] > 0
    assert trained_rows(run.path) == dict.fromkeys(range(8), 1)
    assert before.items() <= {(r["group"], r["episode"]): r["tokens"] for r in runs.records(run.path)}.items()


def test_retention_deletes_old_tokens_and_keeps_the_ledger(run_config):
    run = treadle.train(run_config, {"steps": 6, "checkpoint": {"every": 2, "keep": 0}, "queue.keep_steps": 1})
    assert {record["step"] for record in runs.records(run.path)} == {6}
    assert run.metrics[-1]["ledger/trained"] == 96
    again = treadle.train(run_config, {"steps": 6}, from_step=2)
    assert (again.metrics[-1]["ledger/trained"], again.metrics[-1]["ledger/dropped/rolled_back"]) == (96, 64)
