import asyncio
import json
import re
import runpy
from functools import partial

import numpy as np
import pandas
import pytest
import runs
from datasets import ClassLabel, Dataset
from jupyter_client.manager import run_kernel
from tiny_environments import Letters

import treadle
from treadle import TreadleError
from treadle.inputs.loading import load_inputs

ROWS = [{"prompt": f"question {row}", "answer": row, "tags": ["a"]} for row in range(3)]


def tasks_of(config, rows):
    with load_inputs(treadle.load_config(treadle.load_config(config, {"data.train": rows}))) as inputs:
        return [(task.prompt, task.answer, task.columns) for task in inputs.tasks]


@pytest.mark.parametrize(
    "kind",
    [
        list,
        iter,
        Dataset.from_list,
        lambda rows: Dataset.from_list(rows).with_format("numpy"),
        lambda rows: Dataset.from_list(rows).to_iterable_dataset(),
        lambda rows: Dataset.from_list(rows).to_pandas(),
        lambda rows: lambda: rows,
    ],
)
def test_rows_can_be_objects(run_config, kind):
    assert tasks_of(run_config, kind(ROWS)) == [(row["prompt"], str(row["answer"]), {"tags": ["a"]}) for row in ROWS]


def test_class_labels_and_empty_cells_are_read_as_in_files(run_config):
    labelled = Dataset.from_list([{"prompt": "?", "label": 1}]).cast_column("label", ClassLabel(names=["no", "yes"]))
    assert tasks_of(run_config, labelled)[0][1] == "yes"
    frame = pandas.DataFrame({"prompt": ["a", "b"], "answer": [1, np.nan], "note": [pandas.NA, "x"]})
    assert tasks_of(run_config, frame) == [("a", "1", {"note": None}), ("b", "", {"note": "x"})]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data.train": 7}, "data.train: give a file's name"),
        ({"data.train": {"train": ROWS * 50_000}}, "choose one split"),
        ({"data.train": ["text"] * 100_000}, "index 0: a row must be an object"),
        ({"data.eval": ROWS * 50_000}, "data.eval = "),
        ({"reward": ROWS * 50_000}, "reward: give a name"),
        ({"environment.tools": [0] * 100_000}, "And 99995 more"),
        ({"steps": "x" * 4_000_000}, "steps = "),
        ({"steps": 2, "passes": 1}, "Leave one out"),
    ],
)
def test_a_wrong_type_gets_a_few_lines(run_config, changes, cause):
    with pytest.raises(TreadleError, match=cause) as refusal:
        treadle.train(run_config, changes)
    assert len(str(refusal.value)) < 800


def test_environments_and_tools_can_be_objects_and_a_reward_sees_the_whole_transcript(run_config, tmp_path):
    def roles(transcripts):
        return [len(each) if each[-1]["role"] == "assistant" else 0 for each in transcripts]

    def shout(text: str) -> str:
        return text.upper()

    run = treadle.train(run_config, {"environment.use": partial(Letters, turns=2), "reward": roles, "steps": 1})
    assert all(r["rewards"]["roles"] == 2 * len(r["turns"]) for r in runs.records(run.path))
    run = treadle.train(run_config, {"environment.tools": [shout], "steps": 1, "out": tmp_path / "tools"})
    assert '"shout"' in treadle.Chat(run_config["model"]).decode(runs.records(run.path)[0]["tokens"])
    with pytest.raises(TreadleError, match="was passed from Python"):
        treadle.evaluate(run.path, ROWS)


def test_a_collector_gives_a_reward_its_whole_group_with_fewer_slots_than_that(tiny_model):
    sampler, params = treadle.NativeSampler(tiny_model), treadle.SamplingParams(max_tokens=2)
    with treadle.Grader(lambda completions: [len(completions)] * len(completions)) as grader:
        environment, tasks = partial(treadle.SingleTurn, grader=grader), [treadle.Task("?")]
        with treadle.Collector(
            environment, sampler, tasks, batch_size=2, total=4, concurrency=3, params=params
        ) as batches:
            assert [[t.reward for t in batch] for batch in batches] == [[8] * 16] * 2
    sampler.close()


class Recorder:
    def __init__(self, stop_at=None):
        self.events, self.stop_at = [], stop_at

    def on_step(self, step, metrics):
        self.events.append(("step", step, metrics["step"]))
        return treadle.STOP if step == self.stop_at else None

    async def on_eval(self, step, metrics):
        self.events.append(("eval", step, "eval/test/score" in metrics))

    def on_checkpoint(self, step, path):
        self.events.append(("saved", step, path.is_dir()))

    def on_end(self):
        self.events.append("end")


def test_callbacks_follow_a_run_and_can_end_it_inside_an_event_loop(run_config, caplog):
    class Broken:
        def on_step(self, step, metrics):
            return metrics["no such key"]

    async def main():
        run = treadle.train(run_config, {"data.eval.test": ROWS}, callbacks=[Broken(), recorder])
        return run, treadle.evaluate(run.path, ROWS)

    recorder = Recorder(stop_at=2)
    run, scores = asyncio.run(main())
    assert recorder.events == [("eval", 0, 1), ("step", 1, 1), ("step", 2, 2), ("saved", 2, 1), ("eval", 2, 1), "end"]
    assert scores["eval/test/score"] == run.metrics[-1]["eval/test/score"]
    assert re.search(r"Broken.on_step raised KeyError.*test_from_python.py, line", caplog.text)


@pytest.mark.parametrize(
    ("callback", "cause"),
    [
        (Recorder, "is a class"),
        (print, "has no method to call"),
        (type("Own", (), {"on_log": print})(), "on_log, which is never called"),
        (type("Own", (), {"on_step": lambda self: 0})(), r"must take \(step, metrics\)"),
    ],
)
def test_a_callback_that_could_not_work_is_refused(run_config, callback, cause):
    with pytest.raises(TreadleError, match=cause):
        treadle.train(run_config, callbacks=[callback])


def test_evaluate_gives_parts_and_an_interval(tiny_folder):
    rows = [{"prompt": "?", "answer": row} for row in range(10)]
    scores = treadle.evaluate(tiny_folder, rows, lambda text, gold: {"score": int(gold) < 8, "size": 2}, max_tokens=2)
    wanted = {"score": 0.8, "score_low": 0.4902, "score_high": 0.9433, "part/lambda/size/mean": 2}  # Wilson's.
    assert {key: scores[f"eval/test/{key}"] for key in wanted} == pytest.approx(wanted, abs=1e-4)


@pytest.mark.slow
def test_it_trains_in_a_jupyter_kernel_with_one_line_of_progress(run_config):
    cell = f"""
import treadle
rows = [{{"prompt": "?"}}, {{"prompt": "!"}}]
config = {json.dumps(run_config)} | {{"data": {{"train": rows}}, "reward": lambda completion: len(completion)}}
run = treadle.train(config)
print("score", treadle.evaluate(run.path, rows, lambda completion: 0.5)["eval/test/score"])
"""
    shown = []
    with run_kernel() as kernel:
        reply = kernel.execute_interactive(cell, output_hook=shown.append, timeout=200)
    assert reply["content"]["status"] == "ok", reply["content"]
    bars = [each["msg_type"] for each in shown if "<progress" in str(each["content"].get("data"))]
    assert bars == ["display_data", *["update_display_data"] * 3]
    assert "score 0.5" in "".join(each["content"].get("text", "") for each in shown)


def test_the_script_that_came_from_trl_trains(tiny_folder, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["from_trl.py", tiny_folder, "1"])
    runpy.run_path(str(request.config.rootpath / "examples/from_trl.py"))
    (line,) = map(json.loads, (tmp_path / "runs/short/metrics.jsonl").read_text().splitlines())
    assert line["reward/part/short"] < 0 < line["train/grad_norm"]
