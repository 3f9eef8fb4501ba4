"""The memory plan as users meet it: in `--dry-run --gpu`, at the start of a run, and in the run's folder."""

import json
import logging
import random
import re
import shlex
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import model_shapes
import pytest
import runs
import torch

import treadle
from treadle import TreadleError
from treadle.config.loading import load_config
from treadle.inputs.loading import load_inputs
from treadle.planning.applying import plan_cluster
from treadle.planning.job import Job, Place
from treadle.planning.plan import make_plan
from treadle.runtime.cards import GIB, find_card

# Not getrusage, whose peak a child inherits from this process.
PEAK = "import sys; from treadle.cli import main; main(sys.argv[1:]); print(open('/proc/self/status').read())"
CHATTY = """
import treadle
class Chatty:
    def __init__(self, task): pass
    async def reset(self): return "go"
    async def step(self, action): return treadle.Step(reward=len(set(action.text)), observation="and so on " * 5)
    async def close(self): pass
"""


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("8b")
    model_shapes.write_shape(folder, "qwen3-8b")
    config = {"model": str(folder), "reward": "exact", "out": str(folder / "run")}
    return runs.write_toml(
        folder / "run.toml", config | {"data": {"train": model_shapes.write_prompts(folder, 384, 4)}}
    )


def room_for(monkeypatch, size):
    monkeypatch.setattr(Place, "here", lambda _: Place("cpu", torch.device("cpu"), None, size, size))


def device_record(config):
    return json.loads(Path(config["out"], "device.json").read_text())


@pytest.mark.slow
def test_an_8b_model_with_16k_rows_is_planned_into_80_gb_in_little_memory(large):
    flags = ["train", large, "--dry-run", "--gpu", "A100-80", "--rollout.max-tokens", "16000"]
    said = subprocess.run([sys.executable, "-c", PEAK, *flags], capture_output=True, text=True, check=True).stdout
    assert "8,190,735,360 parameters" in said and "rows of 16384 tokens" in said and "it should fit" in said
    assert int(re.search(r"VmHWM:\s*(\d+) kB", said)[1]) * 1024 < 2 * GIB


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--gpu H100 --lora.rank 0", "--lora.rank 16"),
        ("--gpu A100-40 --rollout.max-tokens 16000 --learner.recompute false", "--learner.recompute auto"),
        ("--gpu L4 --rollout.max-tokens 30000", "--rollout.max-tokens"),
        ("--gpu 28GiB --rollout.max-tokens 30000", "--learner.offload true"),
        ("--gpu 24GiB --dtype float32 --lora.rank 0", "--dtype auto --lora.rank 16"),
        ("--gpu H100 --engine.cache-mb 20", "--engine.cache-mb"),
        ("--gpu T4", "a larger card, such as the L4"),
    ],
)
def test_each_remedy_for_a_run_that_cannot_fit_works(command, large, flags, expected):
    status, shown, said = command("train", large, "--dry-run", *flags.split())
    offered = [line.strip() for line in said.partition("any one of:")[2].strip().splitlines()]
    assert status == 1 and "GiB  weights" in shown and any(line.startswith(expected) for line in offered)
    for remedy in offered:
        words = ["--gpu", remedy.split()[-1]] if "card" in remedy else shlex.split(remedy.partition(" (")[0])
        settings = dict(zip(*[iter(flags.split() + words)] * 2, strict=True))
        assert command("train", large, "--dry-run", *(word for pair in settings.items() for word in pair))[0] == 0


def test_the_plan_fits_wherever_the_leanest_settings_would(large):
    config, generator, verdicts = load_config(large), random.Random(0), []
    with load_inputs(config) as inputs:
        base = Job.of(config, inputs)
    for _ in range(150):
        rollout = {"max_tokens": 2 ** generator.randint(4, 14), "group_size": generator.choice([2, 8, 16])}
        job = replace(base.changed({"rollout": rollout}), lengths=[int(2 ** generator.uniform(4, 14))])
        place, lean = Place.on(find_card(f"{generator.uniform(18, 40):.1f}GiB")), {"token_budget": 1, "recompute": True}
        verdicts.append(make_plan(job, place).fits)
        assert verdicts[-1] == make_plan(job.changed({"learner": lean}), place).fits, (rollout, job.lengths, place)
    assert 20 < sum(verdicts) < 145


def planned(large, place, **settings):
    config = load_config(large, {key.replace("__", "."): value for key, value in settings.items()})
    with load_inputs(load_config(large)) as inputs:
        return make_plan(Job.of(config, inputs), place), config, inputs


def test_an_exact_runs_passes_and_episodes_do_not_depend_on_what_is_free(large):
    card, decided = Place.on(find_card("RTX4090"), exact=True), set()
    for taken in (0, 0.5 * GIB, 1.5 * GIB):
        place = replace(card, room=card.room - taken, most=card.most - taken)
        plan, *_ = planned(large, place, deterministic=True, environment__tools=["submit"])
        assert plan.fits and plan.job.cap
        decided.add((plan.job.cap, plan.processes[0].limits))
    assert len(decided) == 1


@pytest.mark.parametrize("placed", [{"vllm__urls": ["http://127.0.0.1:1"]}, {"cluster__learners": 2}])
def test_open_ended_episodes_are_cut_to_fit_wherever_they_are_sampled(large, placed):
    plan, *_ = planned(large, Place.on(find_card("L4")), environment__tools=["submit"], **placed)
    assert plan.fits and 640 < plan.job.cap < 40960


def test_a_vllm_on_the_same_card_and_a_reference_policy_are_counted(large):
    small, roomy = Place.on(find_card("L4")), Place.on(find_card("H200"))
    assert not planned(large, small, vllm__launch=True)[0].fits and planned(large, roomy, vllm__launch=True)[0].fits
    plan, *_ = planned(large, roomy, lora__rank=0, algorithm__kl_coef=0.1, warmup__data=load_config(large).data.train)
    assert plan.processes[0].parts["reference policy"] == 6 * plan.job.shape.parameters


def test_a_cluster_is_refused_by_the_cards_that_its_learners_report(large):
    _, config, inputs = planned(large, Place.on(find_card("H100")), lora__rank=0, cluster__learners=2)
    with pytest.raises(TreadleError, match=r"(?s)does not fit on A100-40.*Each of 2 learners"):
        plan_cluster(config, inputs, {"learners": [{"card": asdict(find_card(name))} for name in ("H200", "A100-40")]})


def test_a_t4_computes_in_float16(command, run_config, tmp_path):
    config = runs.write_toml(tmp_path / "run.toml", run_config | {"device": "auto"})
    assert "Memory on T4 in float16" in command("train", config, "--dry-run", "--gpu", "t4")[1]


@pytest.mark.parametrize(
    ("name", "gibibytes"), [("rtx 4090", 23.5), ("a100-80gb", 79.1), ("24 GiB", 24), ("8GB", 7.45)]
)
def test_a_card_is_found_as_people_write_it(name, gibibytes):
    assert find_card(name).memory / GIB == pytest.approx(gibibytes, abs=0.01)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dry-run --gpu H101", "Did you mean 'H100'?"),
        ("--dry-run --gpu 0GiB", "A size such as 24GiB"),
        ("--gpu H100", "needs --dry-run"),
        ("--dry-run --gpu H100", "device is 'cpu'"),
    ],
)
def test_a_bad_gpu_flag_is_explained(command, run_config, tmp_path, flags, message):
    status, _, said = command("train", runs.write_toml(tmp_path / "run.toml", run_config), *flags.split())
    assert status == 1 and message in said


def test_a_run_that_cannot_fit_is_refused_before_its_weights_are_looked_for(large, monkeypatch):
    room_for(monkeypatch, 16 * GIB)
    with pytest.raises(TreadleError, match=r"(?s)does not fit on cpu.*30.51 GiB  weights.*--quantize int4"):
        treadle.train(large)


def test_a_run_says_and_records_its_kernels_and_its_plan(run_config, caplog):
    with caplog.at_level(logging.INFO):
        run = treadle.train(run_config, {"steps": 1})
    record, (line,) = device_record(run_config), runs.steps(run)
    assert "Kernels: C." in caplog.text and "none are recomputed" in caplog.text
    assert (record["format"], record["device"], record["plan"]["pass_tokens"]) == (1, "cpu", 1024)
    assert set(record["learners"][0]["operators"].values()) == {"C"} and not record["samplers"][0]["graphs"]
    assert line["engine/in_graphs"] == line["engine/preemptions"] == line["memory/recomputed"] == 0


def test_a_tight_run_recomputes_and_learns_the_same(run_config, tmp_path, monkeypatch):
    run_config["rollout"] |= {"max_tokens": 200, "prompts": 2}
    roomy = treadle.train(run_config, {"steps": 2, "out": str(tmp_path / "roomy")})
    room_for(monkeypatch, 2.2e6)
    tight = treadle.train(run_config, {"steps": 2})
    assert device_record(run_config)["plan"]["recomputes_above"] < 200
    assert runs.steps(tight)[0]["memory/recomputed"] > 0
    assert runs.consumed(tight.path) == runs.consumed(roomy.path)
    assert [line["train/grad_norm"] for line in tight.metrics] == pytest.approx(
        [line["train/grad_norm"] for line in roomy.metrics], rel=1e-3
    )


@pytest.mark.parametrize("limited_by", ["the plan", "the cache"])
def test_episodes_that_outgrow_the_memory_are_cut_and_the_run_goes_on(
    run_config, tmp_path, monkeypatch, caplog, limited_by
):
    (tmp_path / "chatty.py").write_text(CHATTY)
    settings = {"steps": 1, "environment.use": f"{tmp_path}/chatty.py:Chatty", "reward": None, "rollout.prompts": 1}
    settings["rollout.stop"] = list("abcdefghijklmnopqrstuvwxyz\ufffd")
    settings["rollout.max_tokens"] = 40
    if limited_by == "the plan":
        room_for(monkeypatch, 3.5e6)
    else:
        settings["engine.cache_mb"] = 0.125
    (line,) = runs.steps(treadle.train(run_config, settings))
    assert re.search("Episodes are cut at 256 tokens", caplog.text) and line["episodes/ended/token_limit"] == 1
    assert 200 < max(len(each["tokens"]) for each in runs.records(run_config["out"])) < 256 + 60


def test_recompute_is_still_a_bare_flag(command, run_config, tmp_path):
    said = command("train", runs.write_toml(tmp_path / "run.toml", run_config), "--learner.recompute", "--dry-run")[1]
    assert "all are recomputed" in said


@pytest.mark.parametrize(("shape", "card", "row"), [("qwen3-8b", "RTX4090", 32768), ("gpt-oss-20b", "T4", 2048)])
def test_a_quantized_base_fits_where_the_whole_one_does_not(shape, card, row, tmp_path):
    model_shapes.write_shape(tmp_path, shape)
    data = {"train": model_shapes.write_prompts(tmp_path, 384, 4)}
    config = load_config({"model": str(tmp_path), "reward": "exact", "data": data}, {"rollout.max_tokens": row - 384})
    with load_inputs(config) as inputs:
        job, place = Job.of(config, inputs), Place.on(find_card(card))
        plans = [make_plan(each, place) for each in (job, job.changed({"quantize": "int4"}))]
    assert [plan.fits for plan in plans] == [False, True], [plan.needed / GIB for plan in plans]
