"""Trainers whose trajectories come from elsewhere."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import runs
import tiny

import treadle
from treadle import TreadleError
from treadle.queue.store import RunStore


def configured(run_config, source, **changes):
    return treadle.load_config(run_config, {"queue.source": source, "queue.deadline": 60, **changes})


def put_groups(run_config, *groups):
    Path(run_config["out"]).mkdir()
    with closing(treadle.SqliteQueue(Path(run_config["out"], "queue.sqlite"))) as queue:
        for group in groups:
            queue.open_group(group[0].group, len(group))
            queue.put(group)


@pytest.mark.parametrize("rank", [4, 0])
def test_two_dispatchers_give_the_run_that_the_trainer_gives_alone(run_config, rank, tmp_path):
    config = configured(run_config, "dispatch", **{"lora.rank": rank})
    with ThreadPoolExecutor() as threads:
        producers = [threads.submit(treadle.dispatch, config, shard=(index, 2)) for index in range(2)]
        run = treadle.train(config)
        assert [producer.result() for producer in producers] == [None, None]
    assert max(line["gap/mean_abs"] for line in run.metrics) < 1e-4
    runs.assert_same_run(run.path, treadle.train(run_config, {"out": str(tmp_path / "alone"), "lora.rank": rank}).path)


def test_a_dispatcher_with_other_data_is_refused(run_config):
    with pytest.raises(TreadleError, match="expected 4 groups and got 0"):
        treadle.train(configured(run_config, "dispatch", **{"queue.deadline": 0.1}))
    for change in ({"seed": 1}, {"reward": "exact"}):
        with pytest.raises(TreadleError, match="Use its config"):
            treadle.dispatch(configured(run_config, "dispatch", **change))


def test_a_dispatcher_waits_for_a_finished_run_to_be_extended(run_config):
    for steps in (1, 2):
        config = configured(run_config, "dispatch", steps=steps)
        with ThreadPoolExecutor() as threads:
            producer = threads.submit(treadle.dispatch, config)
            time.sleep(0.5)
            assert len(treadle.train(config).metrics) == steps
            producer.result()


def test_a_late_dispatcher_ends_with_a_run_whose_length_is_in_passes(run_config):
    del run_config["steps"]
    config = configured(run_config, "dispatch", passes=1)
    with ThreadPoolExecutor() as threads:
        producer = threads.submit(treadle.dispatch, config)
        assert len(treadle.train(config).metrics) == 2
        producer.result()
    late = configured(run_config, "dispatch", passes=1, **{"queue.deadline": 1})
    treadle.dispatch(late)  # Waiting for a longer run would end in an error, at the deadline.


def test_a_part_that_comes_after_the_deadline_leaves_the_ledger_whole(tmp_path):
    queue = treadle.SqliteQueue(tmp_path / "queue.sqlite")
    queue.open_group("g", 1)
    queue.put([tiny.trajectory(part=0, parts=3)])
    RunStore(queue).give_up(-1)
    assert [t.reason for t in queue.take(1, step=1)[0]] == ["deadline"]
    assert queue.put([tiny.trajectory(part=2, parts=3)]) == 0
    assert queue.ledger() == {"started": 1, "trained": 1, "pending": 0}


def test_free_producers_may_start_first_and_a_short_stream_is_reported(run_config):
    config = configured(run_config, "outside", **{"rollout.max_staleness": 9, "queue.deadline": 0.5})
    for _ in range(2):  # The second time adds nothing.
        treadle.dispatch(config, groups=7)
    with pytest.raises(TreadleError, match="Step 2 expected 4 groups and got 3"):
        treadle.train(config)
    assert runs.last_step(config.out) == 1


def test_a_free_producer_follows_the_weights_and_waits_for_room(run_config):
    config = configured(run_config, "outside", **{"rollout.max_staleness": 1, "queue.capacity": 4, "steps": 6})
    with ThreadPoolExecutor() as threads:
        producer = threads.submit(treadle.dispatch, config, groups=10_000)
        run = treadle.train(config)
        producer.result()
    assert max(max(record["versions"]) for record in runs.records(run.path) if record["step"]) >= 4
    assert max(line["ledger/pending"] for line in run.metrics) <= 5 * 4


class Flaky:
    def __init__(self, sampler, error, failing):
        self.chat, self.sampler, self.error, self.failing = sampler.chat, sampler, error, failing
        self.calls = self.live = self.most_live = 0

    async def sample(self, prompt, params):
        self.calls += 1
        if self.calls in self.failing:
            raise self.error
        self.live += 1
        self.most_live = max(self.most_live, self.live)
        try:
            return await self.sampler.sample(prompt, params)
        finally:
            self.live -= 1


def test_dispatch_retries_what_may_pass_and_cancels_the_rest_on_what_will_not(run_config, tiny_model):
    config = configured(run_config, "outside", **{"rollout.concurrency": 6})
    fatal = Flaky(treadle.NativeSampler(tiny_model), TreadleError("the prompt is too long"), {5})
    with pytest.raises(TreadleError, match="too long"):
        treadle.dispatch(config, fatal)
    assert (fatal.calls, fatal.live) == (6, 0)
    passing = Flaky(treadle.NativeSampler(tiny_model), ConnectionError("reset"), {2, 9})
    treadle.dispatch(config, passing)
    assert (passing.calls, passing.most_live <= 6) == (34, True)


def test_bad_records_are_set_aside_and_ungraded_ones_are_graded(run_config, tiny_model):
    prompt = tiny_model.chat.encode("question 3")
    good = [
        tiny.trajectory("good", 0, None, prompt, tiny_model.chat.encode_text("3")),
        tiny.trajectory("good", 1, None, answer=[9, 9], row=5),
        tiny.trajectory("good", 2, 0.5, answer=[]),
        tiny.trajectory("good", 3, None),
    ]
    bad = [
        tiny.trajectory("bad", 0, answer=[tiny.VOCAB]),
        tiny.trajectory("bad", 1, logprobs=[0, 0, np.nan, 0]),
        tiny.trajectory("bad", 2, np.inf),
        tiny.trajectory("bad", 3, prompt=[]),
        tiny.trajectory("bad", 4, version=7),
        tiny.trajectory("bad", 5, routes=np.zeros((3, 2, 2), np.uint8)),
        tiny.trajectory("bad", 6, None, answer=[tiny.VOCAB], status="failed"),
        tiny.trajectory("bad", 7, turns=(treadle.Turn(2, 4, np.nan),)),
    ]
    put_groups(run_config, bad, good)
    run = treadle.train(configured(run_config, "outside", steps=1, reward="exact", **{"rollout.prompts": 2}))
    records = runs.records(run.path)
    assert [r["dropped"] for r in records] == ["invalid"] * 8 + [None, None, None, "ungraded"]
    assert "outside the vocabulary" in records[0]["error"] and "no such row or prompt" in records[-1]["error"]
    assert [(r["reward"], r["row"]) for r in records[8:10]] == [(1, 3), (0, 5)]
    assert 0 < run.metrics[0]["train/grad_norm"] < np.inf


def test_a_producer_that_outlived_its_trainer_cannot_feed_the_next_one(run_config):
    treadle.train(run_config, {"checkpoint": {"every": 2, "keep": 0}})
    treadle.train(run_config, from_step=2)
    with closing(treadle.SqliteQueue(Path(run_config["out"], "queue.sqlite"))) as queue:
        for name, restart, version in (("abandoned", 0, 3), ("shared", 0, 2), ("current", 1, 3)):
            queue.open_group(name, 1)
            queue.put([tiny.trajectory(name, version=version, restart=restart)])
        assert [group[0].group for group in queue.take(9, step=5)] == ["shared", "current"]
