import asyncio
import runpy
from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import tiny
from tiny_environments import Letters

import treadle
from treadle import SamplingParams, Task, TreadleError

TASKS = [Task(f"question {index}", row=index) for index in range(5)]
SHORT_TURNS = SamplingParams(max_tokens=100, stop_ids=tuple(range(100)))


@pytest.fixture
def collect(tiny_model):
    made = []

    def make(environment=None, **options):
        environment = environment or partial(Letters, turns=3)
        options = {"params": SHORT_TURNS, "group_size": 2, **options}
        made.append(treadle.Collector(environment, treadle.NativeSampler(tiny_model), TASKS, **options))
        return made[-1]

    yield make
    for collector in made:
        collector.close()


def test_groups_are_whole_and_come_from_the_current_weights(collect, tiny_model):
    collector, learner, batches = collect(batch_size=2, total=5), treadle.LocalLearner(tiny_model), []
    for version, batch in enumerate(collector):
        assert collector.version == version
        assert {trajectory.version_range for trajectory in batch} == {(version, version)}
        collector.update_weights(learner.publish(version + 1))
        batches.append(batch)
    assert [len(batch) for batch in batches] == [4, 4, 2]
    assert Counter(t.row for batch in batches for t in batch) == dict.fromkeys(range(5), 2)


def test_a_reward_that_compares_gets_whole_groups_or_is_refused(collect):
    with treadle.Grader(lambda completions: [len(completions)] * len(completions)) as grader:
        environment = partial(treadle.SingleTurn, grader=grader)
        for concurrency in (None, 1):
            batches = collect(environment, yields="trajectories", batch_size=2, total=4, concurrency=concurrency)
            assert [t.reward for batch in batches for t in batch] == [2] * 4
        with pytest.raises(TreadleError, match="grades a whole group"):
            list(collect(environment, yields="trajectories", batch_size=3, total=3))


def test_turns_come_in_batches_of_one_size_and_add_up_to_their_episodes(collect):
    batches = list(collect(yields="turns", batch_size=4, total=24, concurrency=1))
    episodes = [t for batch in collect(yields="trajectories", batch_size=3, total=8) for t in batch]
    assert [len(batch) for batch in batches] == [4] * 6
    for episode in episodes:
        turns = [turn for batch in batches for turn in batch if turn.key == episode.key]
        assert [turn.reward for turn in turns] == [turn.reward for turn in episode.turns]
        assert [token for turn in turns for token in turn.tokens[turn.mask]] == episode.tokens[episode.mask].tolist()


def test_last_turns_keep_the_episodes_reward(collect):
    for trajectory in next(iter(collect(yields="last_turns", batch_size=3))):
        last = trajectory.turns[-1]
        assert trajectory.mask.nonzero()[0].tolist() == list(range(last.start, last.end))
        assert len(trajectory.turns) == 3 and trajectory.reward == sum(turn.reward for turn in trajectory.turns)


def test_it_is_an_async_iterator_with_a_hook(collect):
    async def lengths():
        return [length async for length in collect(batch_size=2, total=3, postprocess=len)]

    assert asyncio.run(lengths()) == [4, 2]


def test_many_environments_run_at_once_and_are_all_closed(collect):
    counts, everyone = Counter(), asyncio.Barrier(20)

    class Waiting(Letters):
        async def reset(self):
            counts["opened"] += 1
            counts["most"] = max(counts["most"], counts["opened"] - counts["closed"])
            if counts["opened"] <= 20:
                await everyone.wait()
            return await super().reset()

        async def close(self):
            counts["closed"] += 1

    with collect(Waiting, yields="trajectories", batch_size=4, concurrency=20) as collector:
        assert [len(batch) for batch in islice(collector, 8)] == [4] * 8
    assert counts["most"] == 20 and counts["opened"] == counts["closed"] <= 32 + 4 + 20


def test_it_writes_to_a_queue(collect, tmp_path):
    queue = treadle.SqliteQueue(tmp_path / "queue.sqlite")
    assert collect(yields="trajectories", batch_size=3, total=10).write_to(queue) == 10
    assert sorted(group[0].row for group in queue.take(9, step=1)) == list(range(5))


def test_a_samplers_error_is_raised_to_the_reader(collect):
    with pytest.raises(TreadleError, match="No weights were published"):
        next(iter(collect(params=SamplingParams(adapter="missing"))))


def test_the_grpo_example_learns(tmp_path, capsys):
    def favour_two_tokens(model):
        model.model.embed_tokens.weight[:, 0] = 3
        model.lm_head.weight[[tiny.END, tiny.make_tokenizer().convert_tokens_to_ids("x")], 0] = 2

    example = Path(__file__).parents[2] / "examples/grpo.py"
    data = tiny.write_lines(
        tmp_path / "rows.jsonl", [{"prompt": f"say x {index}", "answer": "x"} for index in range(8)]
    )
    runpy.run_path(str(example))["main"](data, tiny.make_model(tmp_path / "model", edit=favour_two_tokens), 60)
    rewards = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert sum(rewards[-10:]) / 10 > sum(rewards[:10]) / 10 + 0.05
    assert len(example.read_text().splitlines()) <= 30
