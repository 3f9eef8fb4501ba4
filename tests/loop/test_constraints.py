"""Runs under `rollout.choices`, `rollout.json_schema` and `rollout.pattern`, and what is made from them."""

import csv
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import runs
import servers
import tiny
import torch

import treadle
from treadle import TreadleError
from treadle.chat.constraints import Constraint
from treadle.chat.matchers import matcher_for
from treadle.inputs.loading import load_inputs
from treadle.model import allowed
from treadle.queue import codec
from treadle.queue.records import read_records

LABELS = ["no", "not", "table"]
SCHEMA = {
    "type": "object",
    "properties": {"tag": {"enum": ["x", "y"]}, "why": {"type": "string", "maxLength": 3}},
    "required": ["tag", "why"],
    "additionalProperties": False,
}


def labelled(folder, model):
    rows = [{"prompt": f"question {index}", "answer": LABELS[index % 3]} for index in range(6)]
    data = tiny.write_lines(folder / "labelled.jsonl", rows)
    return {
        "model": model,
        "device": "cpu",
        "out": str(folder / "run"),
        "steps": 2,
        "reward": "exact",
        "data": {"train": data, "eval": {"dev": data}},
        "rollout": {"prompts": 6, "group_size": 8, "max_tokens": 4, "choices": True},
        "lora": {"rank": 4},
        "optimizer": {"lr": 1e-2},
    }


@pytest.fixture
def config(tmp_path, tiny_folder):
    return labelled(tmp_path, tiny_folder)


@pytest.fixture
def unlabelled(run_config, tmp_path):
    tiny.write_lines(tmp_path / "train.jsonl", [{"prompt": f"question {index}"} for index in range(8)])
    return run_config | {"steps": 1, "rollout": run_config["rollout"] | {"max_tokens": 40}}


@pytest.fixture(scope="module")
def routed(tmp_path_factory, tiny_folder):
    """A finished run with `choices = true`, whose training rows are gone."""
    folder = tmp_path_factory.mktemp("routed")
    config = labelled(folder, tiny_folder)
    config["data"]["train"] = str(folder / "train.jsonl")
    (folder / "train.jsonl").write_text((folder / "labelled.jsonl").read_text())
    treadle.train(config, {"steps": 1}, quiet=True)
    run = treadle.train(config, quiet=True)
    (folder / "train.jsonl").unlink()
    return run


def trajectories(out):
    with closing(treadle.SqliteQueue(out / "queue.sqlite")) as queue:
        return [record.trajectory for record in read_records(queue)]


def completions(text):
    return {line["completion"] for line in tiny.read_lines(text)}


def test_a_run_trains_only_the_tokens_that_tell_choices_apart(routed, tiny_model):
    chat = tiny_model.chat
    trained = {"no": "n<eot>", "not": "nt", "table": "t"}
    for t in (stored := trajectories(routed.path)):
        assert t.tokens[t.turns[0].start :].tolist() == [*chat.encode_text(t.completion), tiny.TURN_END]
        assert (t.status, chat.decode(t.tokens[t.mask])) == ("completed", trained[t.completion])
        assert not t.logprobs[~t.mask].any()
    assert {t.completion for t in stored} == set(LABELS)
    steps = runs.steps(routed)
    assert len(steps) == 2 and all(line["gap/mean_abs"] < 1e-6 and line["train/grad_norm"] > 0 for line in steps)
    assert all(0 < line["tokens/trained"] <= 2 * line["train/rows"] for line in steps)


def test_log_probs_are_those_of_transformers_over_the_choices(routed, tiny_model, tiny_oracle):
    t, first = trajectories(routed.path)[0], tiny_model.chat.encode_text("nt")
    start = t.turns[0].start
    expected = tiny.oracle_distribution(tiny_oracle, t.tokens[:start])[-1, first].log_softmax(-1)
    assert t.logprobs[start] == pytest.approx(expected[first.index(t.tokens[start])].item(), abs=1e-4)


def test_a_queue_with_sets_has_a_newer_format(routed, tmp_path):
    with closing(treadle.SqliteQueue(tmp_path / "plain.sqlite")) as queue:
        queue.open_group("g", 1)
        queue.put([tiny.trajectory()])
    for path, format in ((tmp_path / "plain.sqlite", 1), (routed.path / "queue.sqlite", 2)):
        with closing(sqlite3.connect(path)) as db:
            assert db.execute("PRAGMA user_version").fetchone() == (format,)


def test_later_commands_have_the_runs_choices(routed, command, tiny_folder, tmp_path):
    assert completions((routed.path / "evals/step-000002.jsonl").read_text()) <= set(LABELS)
    assert completions(command("sample", routed.path, "new", "-n", 32, "--seed", 0)[1]) == set(LABELS)
    assert completions(command("sample", routed.path, "new", "--rollout.choices", '["other"]')[1]) == {"other"}
    answers = tmp_path / "answers.jsonl"
    for target in ([routed.path], [tiny_folder, "--like", routed.path]):
        assert command("eval", *target, "--answers", answers)[0] == 0
        assert completions(answers.read_text()) <= set(LABELS)
    treadle.evaluate(routed.path, overrides={"rollout.choices": False}, answers=answers)
    assert not completions(answers.read_text()) & set(LABELS)
    assert command("replay", routed.path, "--step", 2)[0] == 0


def test_an_export_carries_its_constraint(routed, tmp_path):
    export = treadle.export(routed.path, tmp_path / "export")
    assert json.loads((export / "answer_schema.json").read_text()) == {"type": "string", "enum": LABELS}
    card = (export / "README.md").read_text()
    assert "scores need this constraint" in card and "answer_schema.json" in card


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ({"algorithm.kl_coef": 0.1, "lora.targets": ["mlp", "lm_head"]}, 1e-6),
        ({"deterministic": True}, 0),
        ({"deterministic": True, "rollout.top_k": 20}, 0),
        ({"lora.rank": 0, "optimizer.lr": 1e-3}, 1e-6),
    ],
)
def test_a_schema_with_free_text_has_no_gap(unlabelled, settings, most, monkeypatch):
    monkeypatch.setattr(allowed, "MOST_GATHERED", 16)
    run = treadle.train(unlabelled, {"rollout.json_schema": SCHEMA, "steps": 2} | settings, quiet=True)
    assert all(line["gap/mean_abs"] <= most and line["train/grad_norm"] > 0 for line in run.metrics)
    assert run.metrics[0].get("train/kl", 0) < 1e-9
    stored = trajectories(run.path)
    assert all(list(json.loads(t.completion)) == ["tag", "why"] for t in stored)
    assert max(len(each) for t in stored for each in t.allowed.sets) > 100


def test_a_teacher_scores_over_the_same_sets(unlabelled, tiny_folder):
    settings = {"rollout.json_schema": SCHEMA, "algorithm.teacher": tiny_folder, "steps": 1}
    (line,) = treadle.train(unlabelled, settings, quiet=True).metrics
    assert abs(line["teacher/kl"]) < 1e-5


def test_a_run_on_a_server_has_no_gap(config, tiny_folder, tmp_path):
    with servers.in_thread(tiny_folder, tmp_path / "state") as server:
        run = treadle.train(config, {"server": server.url, "device": "auto", "steps": 1}, quiet=True)
    assert runs.steps(run)[0]["gap/mean_abs"] < 1e-6
    assert {t.completion for t in trajectories(run.path)} == set(LABELS)


def test_answers_whose_every_token_is_forced_train_nothing(unlabelled):
    (line,) = treadle.train(unlabelled, {"rollout.choices": ["yes"], "steps": 1}, quiet=True).metrics
    assert (line["tokens/trained"], line["tokens/sampled"], line["reward/mean"]) == (0, 64, 3 / 8)


def test_each_source_and_set_has_its_own(config, tmp_path, command):
    with (tmp_path / "own.csv").open("w", newline="") as file:
        rows = [["one", "a", '["a", "b"]', '{"enum": [1, 2]}'], ["two", "7", "[7, 'c']", '{"const": 7}']]
        csv.writer(file).writerows([["prompt", "answer", "Options", "shape"], *rows])
    (tmp_path / "digit.json").write_text('{"type": "integer", "minimum": 0, "maximum": 9}')
    own = str(tmp_path / "own.csv")
    mix = {"labels": {}, "rows": {"train": own, "choices": "options"}, "free": {"choices": False}}
    mix["digits"] = {"train": f"{own}@[1:]", "json_schema": str(tmp_path / "digit.json")}
    sets = {"rows": own, "shapes": f"{own}@[1:]", "words": own}
    constraints = {"shapes": {"json_schema": "shape"}, "words": {"pattern": "[a7]"}}
    settings = {"mix": mix, "data.eval": sets, "eval.constraints": constraints, "steps": 1, "rollout.prompts": 8}
    run = treadle.train(config, settings, quiet=True)
    assert runs.steps(run)[0]["gap/mean_abs"] < 1e-6
    said = {name: {(t.row, t.completion) for t in trajectories(run.path) if t.source == name} for name in mix}
    assert {row for row, _ in said["rows"]} == {0, 1} and said["rows"] <= {(0, "a"), (0, "b"), (1, "7"), (1, "c")}
    assert {text for _, text in said["labels"]} == set(LABELS)
    assert said["digits"] and all(re.fullmatch(r"\d", text) for _, text in said["digits"])
    assert all((t.allowed is None) == (t.source == "free") for t in trajectories(run.path))
    answers = tiny.read_lines((run.path / "evals/step-000001.jsonl").read_text())
    scored = {(each["set"], each["row"]): each["completion"] for each in answers}
    assert scored["shapes", 1] == "7" and scored["rows", 1] in ("7", "c") and scored["words", 0] in ("a", "7")

    (tmp_path / "digit.json").unlink()
    assert "--source" in command("sample", run.path, "new")[2]
    assert "has no row" in command("sample", run.path, "new", "--source", "rows")[2]
    assert completions(command("sample", run.path, "new", "--source", "digits")[1]) < set("0123456789")
    export = treadle.export(run.path, tmp_path / "export")
    assert json.loads((export / "answer_schema.mix.digits.json").read_text())["maximum"] == 9
    assert json.loads((export / "answer_schema.eval.words.json").read_text())["pattern"] == "^(?:[a7])$"
    assert "column `options`" in (export / "README.md").read_text()


def test_a_schemas_file_that_has_changed_is_another_run(unlabelled, tmp_path):
    (file := tmp_path / "schema.json").write_text('{"enum": [1, 2]}')
    treadle.train(unlabelled, {"rollout.json_schema": str(file)}, quiet=True)
    file.write_text('{"enum": [1, 3]}')
    with pytest.raises(TreadleError, match=r"rollout\.json_schema was"):
        treadle.train(unlabelled, {"rollout.json_schema": str(file)}, quiet=True)


def test_supervised_steps_are_unconstrained_and_their_evaluations_are_not(config):
    run = treadle.train(config, {"warmup.data": config["data"]["train"], "warmup.steps": 1, "steps": 1}, quiet=True)
    assert all(t.allowed is None and t.mask.sum() > 2 for t in trajectories(run.path / "warmup"))
    assert completions((run.path / "warmup/evals/step-000000.jsonl").read_text()) <= set(LABELS)
    rollout = {"choices": True, "prompts": 2}
    alone = treadle.train(config, {"algorithm.preset": "sft", "rollout": rollout, "out": f"{run.path}2"}, quiet=True)
    assert completions((alone.path / "evals/step-000002.jsonl").read_text()) <= set(LABELS)


def test_each_turn_of_an_environment_is_constrained(unlabelled, tmp_path):
    (tmp_path / "game.py").write_text(
        "import treadle\n"
        "class Game:\n"
        "    def __init__(self, task): self.moves = []\n"
        "    def reset(self): return 'Move.'\n"
        "    def step(self, action):\n"
        "        self.moves.append(action.text)\n"
        "        assert action.text in ('left', 'right')\n"
        "        return treadle.Step(observation='Again.' if len(self.moves) < 3 else None, reward=len(action.text))\n"
    )
    settings = {"environment.use": f"{tmp_path}/game.py:Game", "rollout.choices": ["left", "right"], "steps": 1}
    run = treadle.train(unlabelled, settings, quiet=True)
    assert run.metrics[0]["gap/mean_abs"] < 1e-6
    assert {(t.status, len(t.turns), t.mask.sum()) for t in trajectories(run.path)} == {("completed", 3, 3)}


def test_a_dry_run_shows_the_constraint(config, command, tmp_path):
    runs.write_toml(tmp_path / "run.toml", config | {"rollout": {}})
    status, out, err = command("train", tmp_path / "run.toml", "--rollout.choices", "--dry-run")
    assert status == 0 and "one of 3 choices: 'no', 'not', 'table'" in out + err


NO_CHOICES = {"rollout.choices": None}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rollout.choices": ["no", "table"]}, r"line 2: rollout.choices cannot produce the gold answer 'not'.*: 2\."),
        ({"eval.constraints.dev.pattern": "not?"}, "line 3: eval.constraints.dev.pattern cannot produce .*'table'"),
        ({"rollout.choices": []}, "list of choices is empty"),
        ({"rollout.choices": ["a", " "]}, "not blank"),
        ({"rollout.choices": ["a<eot>"], "rollout.max_tokens": 9}, "holds the stop token"),
        ({"rollout.choices": "labels"}, "line 1: there is no column 'labels', which rollout.choices names"),
        ({"rollout.choices": "answer"}, "line 1, column 'answer': choices must be a list"),
        ({"rollout.pattern": "a"}, "choices and pattern cannot be used together"),
        ({"mix.a": {"pattern": "a", "json_schema": {}}}, "json_schema and pattern cannot be used together"),
        ({"rollout.max_tokens": 3}, "'table' takes 4 tokens.*Raise rollout.max_tokens from 3 to 4"),
        ({"eval.max_tokens": 3}, "Raise eval.max_tokens"),
        ({"rollout.stop": ["b"]}, "holds the stop string"),
        (NO_CHOICES | {"rollout.pattern": "(a"}, "(?s)rollout.pattern: .*unclosed group"),
        (NO_CHOICES | {"rollout.json_schema": {"type": "nothing"}}, "rollout.json_schema: .*Invalid type: nothing$"),
        (NO_CHOICES | {"rollout.json_schema": "gone.json"}, "gone.json, which cannot be read"),
        (NO_CHOICES | {"rollout.json_schema": SCHEMA}, "Every answer is over 4 tokens"),
        ({"eval.constraints.test.choices": True}, "no evaluation set"),
        ({"eval.constraints.dev.choice": True}, "Did you mean 'choices'"),
        ({"vllm.launch": True}, "vLLM .* rollout.choices"),
        ({"environment.tools": ["submit"]}, "rollout.choices would forbid every call"),
        ({"environment.command": ["true"]}, "environment.command"),
        (
            {"algorithm.preset": "sft", "data.eval": {}, "reward": None, "rollout": {"choices": True}},
            "no use for rollout.choices",
        ),
    ],
)
def test_bad_input_is_refused_at_the_start(config, settings, message):
    with pytest.raises(TreadleError, match=message):
        treadle.train(config, settings, quiet=True)
    assert not Path(config["out"]).exists()


def opened(config, tmp_path, rows, settings):
    data = tiny.write_lines(tmp_path / "rows.jsonl", [{"prompt": "?", **row} for row in rows])
    settings = {"data": {"train": data}, "rollout": {"max_tokens": 40}, **settings}
    with load_inputs(treadle.load_config(config, settings)) as inputs:
        return inputs.sources[None].constraints


def test_a_rows_own_schema_is_refused_with_its_row(config, tmp_path):
    rows = [{"answer": "1", "shape": shape} for shape in ({"type": "integer"}, {"$ref": "#/gone"})]
    with pytest.raises(TreadleError, match=r"line 2, column 'shape': .*cannot be enforced"):
        opened(config, tmp_path, rows, {"rollout.json_schema": "shape"})


def test_a_gold_answer_counts_in_any_form_that_its_reward_takes(config, tmp_path):
    reordered = [{"answer": '{"why":"é",\n"tag":"x"}'}]
    assert opened(config, tmp_path, reordered, {"rollout.json_schema": SCHEMA, "reward": "f1"})
    with pytest.raises(TreadleError, match=re.escape('would write \'{"tag": "x", "why": "é"}\'')):
        opened(config, tmp_path, reordered, {"rollout.json_schema": SCHEMA})
    worked, boxed = [{"answer": "2 + 2 is 4.\n#### 4"}], {"rollout.pattern": r"\\boxed\{\d+\}"}
    assert opened(config, tmp_path, worked, boxed | {"reward": "math"})
    assert opened(config, tmp_path, worked, boxed | {"rollout.check_golds": False})
    with pytest.raises(TreadleError, match="cannot produce"):
        opened(config, tmp_path, worked, boxed)


def test_free_text_adds_little_to_the_queue_with_a_real_vocabulary():
    chat = treadle.Chat(tiny.REAL_MODEL)
    constraint = Constraint.of_schema(SCHEMA | {"properties": {"tag": {"type": "string"}, "why": {"type": "string"}}})
    matcher = matcher_for(chat, constraint.sampling(chat, [5], treadle.SamplingParams()))
    answer = chat.encode_text(json.dumps({"tag": "a card", "why": "the customer has lost it and " * 50}))
    for token in answer:
        matcher.advance(token)
    sets = matcher.report(2, len(answer))
    assert sum(own is not None and len(own) > 40_000 for _, own in sets.entries()) > 300
    plain, constrained = (codec.encode(tiny.trajectory(answer=answer, allowed=each)) for each in (None, sets))
    assert len(constrained) < 4 * len(plain) and codec.decode(constrained).allowed == sets


def test_in_bfloat16_a_large_set_is_scored_from_the_samplers_own_logits(tiny_folder, monkeypatch):
    monkeypatch.setattr(allowed, "MOST_GATHERED", 16)
    decoder = treadle.load_model(tiny_folder, device="cpu", dtype="bfloat16").decoder
    decoder.prepare()
    hidden = (8 * torch.randn(8, 32, generator=torch.Generator().manual_seed(0))).bfloat16().requires_grad_()
    sets = [allowed.TokenSet.of(range(5, 200))] * 8
    with torch.no_grad():
        sampled = allowed.allowed_logits(decoder, hidden, (), sets).float().log_softmax(-1)[:, 9]
    learnt, _ = allowed.allowed_logprobs(decoder, hidden, torch.full((8,), 9), torch.ones(8), None, sets)
    np.testing.assert_allclose(learnt.detach(), sampled, atol=1e-5)
    learnt.sum().backward()
    wide = hidden.detach().float().requires_grad_()
    (wide @ decoder.head.weight[5:200].float().T).log_softmax(-1)[:, 4].sum().backward()
    np.testing.assert_allclose(hidden.grad.float(), wide.grad, atol=0.02)
