"""tinker-cookbook's own recipes, unchanged, on a tiny random model with a real tokenizer."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tinker
import tinker_clients as clients
import tiny
import transformers

COOKBOOK = importlib.util.find_spec("tinker_cookbook")
pytestmark = pytest.mark.skipif(COOKBOOK is None, reason="tinker-cookbook is not installed: run `make test-cookbook`")
KEY = "tml-cookbook"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), transformers.AutoTokenizer.from_pretrained(tiny.REAL_MODEL)
    tiny.make_model(folder, vocab_size=len(tokenizer), max_position_embeddings=2048)
    tokenizer.save_pretrained(folder)
    with clients.serving(str(folder), tmp_path_factory.mktemp("state")) as served:
        yield served


def run(served, recipe, settings, out, steps=2):
    """Returns the metrics of the updates that have been logged in `out`."""
    common = f"model_name={served.model} renderer_name=qwen3_instruct max_steps={steps} log_path={out}"
    command = [sys.executable, Path(__file__).with_name("launch.py"), recipe, "behavior_if_log_dir_exists=resume"]
    options = {"env": os.environ | {"TINKER_API_KEY": KEY}, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run([*command, *common.split(), *settings.split()], text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout[-4000:]
    metrics, checkpoints = (tiny.read_lines((out / f"{name}.jsonl").read_text()) for name in ("metrics", "checkpoints"))
    rest = tinker.RestClient(base_url=served.url, api_key=KEY)
    assert rest.get_weights_info_by_tinker_path(checkpoints[-1]["state_path"]).result().base_model == served.model
    return [line for line in metrics if "grad_norm" in line]


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("preference.shorter", "batch_size=2 group_size=4 max_tokens=16 eval_every=0"),
        ("multiplayer_rl.guess_number", "batch_size=1 group_size=2 max_tokens=2 eval_every=0"),
    ],
    ids=["shorter", "guess_number"],
)
def test_a_recipe_trains_on_what_it_sampled(served, tmp_path, recipe, settings):
    steps = run(served, recipe, settings, tmp_path / "run")
    assert [line["step"] for line in steps] == [0, 1]
    assert [line["optim/kl_sample_train_v1"] for line in steps] == pytest.approx([0, 0], abs=1e-4)


def test_math_rl_trains_and_resumes(served, tmp_path):
    settings = "env=arithmetic groups_per_batch=2 group_size=4 lora_rank=8"
    first = run(served, "math_rl", settings, tmp_path / "run")
    both = run(served, "math_rl", settings, tmp_path / "run", steps=4)
    assert (len(first), both[:2]) == (2, first)
    assert [line["step"] for line in both] == [0, 1, 2, 3]


def test_chat_sl_trains(served, tmp_path):
    data = Path(COOKBOOK.origin).parent / "example_data/conversations.jsonl"
    steps = run(served, "chat_sl", f"dataset={data} batch_size=2 max_length=256 lora_rank=8", tmp_path / "run")
    assert [line["grad_norm"] > 0 for line in steps] == [True, True]
