import re
import shutil
from pathlib import Path

import pytest
import runs
import tiny
import tiny_vision

import treadle
from treadle.recipes import shapes


@pytest.fixture
def dry_run(command, tmp_path):
    return lambda config, *flags: command("train", runs.write_toml(tmp_path / "run.toml", config), "--dry-run", *flags)


def test_it_shows_the_prompt_and_counts_parameters_without_weights_or_writing(dry_run, run_config, tmp_path):
    bare = shutil.copytree(run_config["model"], tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    status, said, _ = dry_run(run_config | {"model": str(bare), "reward": "exact"})
    assert status == 0 and not Path(run_config["out"]).exists()
    assert "<s>u:question 0<eot>\na:" in said and "8 of 8 rows' own answers earn full reward" in said

    trained = treadle.LocalLearner(treadle.load_model(run_config["model"]), treadle.LoraConfig(rank=4)).publish()
    counts = tiny.oracle(run_config["model"]).num_parameters(), sum(t.numel() for t in trained.tensors.values())
    assert f"{counts[0]:,} parameters, of which {counts[1]:,} train" in said and "it should fit" in said


def test_it_says_when_a_model_will_not_fit(dry_run, run_config, tmp_path):
    huge = shutil.copytree(run_config["model"], tmp_path / "huge")
    text = (huge / "config.json").read_text()
    (huge / "config.json").write_text(re.sub(r'"intermediate_size": \d+', '"intermediate_size": 10000000000', text))
    status, _, said = dry_run(run_config | {"model": str(huge)})
    assert status == 1 and "does not fit" in said


def test_it_warns_of_a_reward_that_cannot_teach(dry_run, run_config, tmp_path):
    (tmp_path / "same.py").write_text("def score(completion, answer):\n    return 0.5\n")
    assert "Right and wrong replies earn the same" in dry_run(run_config, "--reward", f"{tmp_path}/same.py:score")[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--reward", "{}/broken.py:score"], "KeyError: 'city'"),
        (["--data.train", "{}/absent.jsonl"], "absent.jsonl"),
        (["--rollout.group-sise", "2"], "group_size"),
        (["--out", "{}"], "not empty and holds no run"),
        (["--profile"], "for a real run"),
        (["--vllm.launch", "--vllm.python", "{}/absent"], "is not a program"),
        (["--vllm.launch", "--vllm.python", "false"], "vLLM is not installed"),
        (["--device", "auto", "--server", "http://127.0.0.1:1", "--lora.rank", "0"], "only new LoRA adapters"),
        (["--tracking.wandb", "team/project"], "WANDB_ENTITY"),
    ],
)
def test_it_fails_on_what_would_stop_the_run(dry_run, run_config, tmp_path, flags, message):
    (tmp_path / "broken.py").write_text("def score(completion, answer, **row):\n    return row['city']\n")
    status, _, said = dry_run(run_config, *(flag.format(tmp_path) for flag in flags))
    assert status == 1 and message in " ".join(said.split())


def test_it_says_where_a_run_would_resume_and_leaves_it_alone(dry_run, run_config):
    treadle.train(run_config, {"steps": 2})
    before = runs.contents(run_config["out"])
    assert "from step 2, and train to step 4" in dry_run(run_config)[1]
    assert dry_run(run_config, "--optimizer.lr", "0.5")[0] == 1
    assert runs.contents(run_config["out"]) == before


@pytest.mark.parametrize("flags", [["--cluster.learners", "2"], ["--queue.backend", "transfer_queue"]])
def test_it_names_a_missing_extra(dry_run, run_config, monkeypatch, flags):
    monkeypatch.setattr("treadle.queue.transfer_service.find_spec", lambda name: None)
    status, _, said = dry_run(run_config, *flags)
    assert status == 1 and "[cluster]'" in said


def test_it_refuses_images_for_vllm(dry_run, run_config, tmp_path):
    config = run_config | {"model": tiny_vision.make_model(tmp_path / "sees"), "vllm": {"urls": ["http://127.0.0.1:1"]}}
    status, _, said = dry_run(config, "--data.train", f"{shapes.__file__}:train")
    assert status == 1 and "images to vLLM" in " ".join(said.split())


def test_it_fails_if_the_environment_crashes(dry_run, run_config, tmp_path):
    (tmp_path / "game.py").write_text(
        "import treadle\nclass Game(treadle.ToolEnvironment):\n"
        "    def __init__(self, task): super().__init__(task, [treadle.submit])\n"
        "    async def grade(self, answer): return 1 / 0\n"
    )
    status, shown, said = dry_run(run_config, "--environment.use", f"{tmp_path}/game.py:Game")
    assert status == 1 and "ZeroDivisionError" in said and "question 0" in shown


def test_it_compares_the_first_adapter_with_the_config(dry_run, run_config, tmp_path):
    treadle.export(treadle.train(run_config, {"steps": 1, "out": str(tmp_path / "first")}).path, tmp_path / "adapter")
    assert dry_run(run_config, "--lora.init", tmp_path / "adapter")[0] == 0
    assert "rank 4 and alpha 4" in dry_run(run_config, "--lora.init", tmp_path / "adapter", "--lora.rank", 8)[2]


def test_it_heeds_the_targets_of_a_model_that_runs_through_transformers(dry_run, run_config, tmp_path):
    config = run_config | {"model": tiny.make_model(tmp_path / "gpt2", "gpt2")}
    lora = treadle.LoraConfig(rank=4, targets=("mlp", "lm_head"))
    trained = treadle.LocalLearner(treadle.load_model(config["model"]), lora).publish().tensors
    shown = dry_run(config, "--lora.targets", '["mlp", "lm_head"]')[1]
    assert f"of which {sum(t.numel() for t in trained.values()):,} train" in shown
    assert "cannot adapt" in " ".join(dry_run(config, "--lora.targets", "q_proj")[2].split())
