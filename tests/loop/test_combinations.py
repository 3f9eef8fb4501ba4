"""Seeded combinations of features. Each is refused at the start, or runs with a small gap, resumes to the same weights
and exports to the same log-probs.

`TREADLE_DRAWS=200` tries the first 200 seeds, and `-k 'seed17]'` with it repeats one of them.
"""

import os
import random
import string
from pathlib import Path

import families
import numpy as np
import peft
import pytest
import runs
import tiny
import tiny_environments
import torch

import treadle

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

DRAWS = int(os.environ.get("TREADLE_DRAWS", "5"))
ENVIRONMENTS = tiny_environments.__file__
STEPS = 3
CHANCE = 0.45
"""Of each feature being in a combination."""
MOST_REFUSALS = 50
EXPORT_TOLERANCE = 3e-4

MODELS = {
    "llama": ("llama", {}),
    "tied": ("qwen2", {"tie_word_embeddings": True}),
    "experts": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "through transformers": ("gemma2", {}),
}
BASE = {
    "device": "cpu",
    "steps": STEPS,
    "rollout": {"prompts": 2, "group_size": 4, "max_tokens": 8},
    # With the usual eps, Adam would turn the rounding in a gradient near zero into a whole step.
    # At a higher rate a constrained policy can collapse, and dynamic sampling then finds only flat groups.
    "optimizer": {"lr": 1e-3, "eps": 1e-4},
    "checkpoint": {"every": 1, "keep": 0},
}
SUPERVISED = {"algorithm": {"preset": "sft"}, "reward": None, "rollout": {"prompts": 2}}
SUPERVISED_FEATURES = ("weights", "precision", "determinism", "regulariser", "schedule", "evaluation", "learner")


def features(rows, teacher):
    """Each feature's variants, as overrides."""
    presets = ["dr_grpo", "dapo", "gspo", "cispo", "ppo"]
    stops = list(string.punctuation)  # A turn that is cut off ends its episode.
    return {
        "weights": [
            {"lora.rank": 0},
            {"lora.rank": 0, "optimizer.weight_decay": 0.1},
            {"lora.rank": 3, "lora.alpha": 12, "lora.targets": ["attention", "lm_head"]},
            {"lora.rank": 4, "lora.targets": ["attention", "experts"]},
        ],
        "precision": [
            {"quantize": "int8"},
            {"quantize": "int4"},
            {"dtype": "bfloat16", "engine.max_sequences": 1},
            {"dtype": "float16", "engine.max_sequences": 1},
            {"engine.dtype": "bfloat16", "engine.max_sequences": 1},
        ],
        "determinism": [{"deterministic": True}],
        "algorithm": [
            *({"algorithm.preset": preset} for preset in presets),
            {"algorithm.advantage": "rloo", "algorithm.loss": "reinforce"},
            {"algorithm.advantage": "reinforce++", "algorithm.epochs": 2},
        ],
        "regulariser": [
            {"algorithm.kl_coef": 0.1},
            {"algorithm.kl_coef": 0.1, "algorithm.kl_in": "reward"},
            {"algorithm.entropy_coef": 0.01},
            {"algorithm.teacher": teacher},
        ],
        "off-policy": [
            {"algorithm.off_policy": "decoupled", "algorithm.reject": "token"},
            {"algorithm.off_policy": "bypass"},
            {"rollout.max_staleness": 1},
        ],
        "sampling": [{"rollout.temperature": 0.7}, {"rollout.top_k": 20}, {"rollout.top_p": 0.8}],
        "answers": [
            {"rollout.pattern": "[a-c0-9]{1,3}-[a-c0-9]{1,3}", "rollout.check_golds": False},
            {"rollout.choices": ["yes", "no", "not 1", "42"], "rollout.check_golds": False},
            {"rollout.stop": ["a", "e", "1", "2"]},
        ],
        "turns": [
            {"environment.use": f"{ENVIRONMENTS}:Letters", "environment.options": {"turns": 2}, "rollout.stop": stops}
        ],
        "prompts": [
            {"rollout.adaptive": True, "rollout.group_size": 6},
            {"algorithm.dynamic_sampling": True},
            {"mix.plain.weight": 2, "mix.polite.prompt_suffix": ", please", "data.reweight": True},
        ],
        "warm-up": [{"warmup.data": rows, "warmup.steps": 2, "warmup.rows": 2}],
        "schedule": [{"optimizer.schedule": "cosine"}, {"optimizer.warmup": 2}],
        "evaluation": [{"data.eval.held": f"{rows}@[0:2]", "eval.every": 2, "checkpoint.best": "held"}],
        "engine": [{"engine.speculate": True}, {"engine.max_sequences": 3, "engine.prefill_tokens": 7}],
        "learner": [{"learner.token_budget": 24}, {"learner.recompute": True, "learner.offload": True}],
    }


def draw(generator, choices):
    overrides = {}
    for variants in choices.values():
        if generator.random() < CHANCE:
            overrides |= generator.choice(variants)
    return overrides


def checksum(completion):
    """A reward that differs between almost any two answers, so that steps have a gradient."""
    return sum(completion.encode()) % 11 / 10


class Progress:
    """A callback that notes the steps made, and may stop the run."""

    def __init__(self, stop_after=None):
        self.steps = []
        self.stop_after = stop_after

    def on_step(self, step, metrics):
        self.steps.append(step)
        return treadle.STOP if step == self.stop_after else None


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    lines = [{"prompt": f"question {index}", "answer": f"it is {index}"} for index in range(5)]
    return tiny.write_lines(tmp_path_factory.mktemp("rows") / "train.jsonl", lines)


@pytest.fixture(scope="module")
def choices(rows, tmp_path_factory):
    return features(rows, teacher=tiny.make_model(tmp_path_factory.mktemp("teacher"), num_hidden_layers=1))


def make_model(generator, folder):
    """Half of the draws take one of the current families."""
    if generator.random() < 0.5:
        name = generator.choice(list(families.SHAPES))
        return name, families.make(folder, name)
    name = generator.choice(list(MODELS))
    family, shape = MODELS[name]
    return name, tiny.make_model(folder, family, **shape)


def train_unless_refused(base, overrides):
    try:
        config = treadle.load_config(base, overrides)
    except treadle.TreadleError:
        return None
    try:
        return treadle.train(config, quiet=True)
    except treadle.TreadleError as refusal:
        assert not Path(config.out, "config.json").exists(), "It was refused only after the run had begun."
        # Otherwise a feature that is simply broken would pass for a refused combination.
        assert any(key in str(refusal) for key in overrides), "The refusal names none of the keys that were drawn."
        return None


def is_float32(config):
    return config.dtype == config.engine.dtype == "auto"


def assert_small_gap(config, run):
    steps = runs.steps(run)
    assert [line["step"] for line in steps] == list(range(1, STEPS + 1))
    assert max(line["train/grad_norm"] for line in steps) > 0
    if config.algorithm.supervised:
        return
    gap = max(line["gap/on_policy"] for line in steps)
    if not is_float32(config):
        assert gap < 0.1
    elif config.deterministic:
        assert gap == 0
    else:
        assert gap < 1e-4


def assert_resumes(config, run, other):
    """A second run is stopped after its first step, and resumed."""
    first, second = Progress(stop_after=1), Progress()
    treadle.train(config, {"out": other}, callbacks=[first], quiet=True)
    resumed = treadle.train(config, {"out": other}, callbacks=[second], quiet=True)
    assert (first.steps, second.steps) == ([1], [2, 3])
    assert_small_gap(config, resumed)
    if config.rollout.max_staleness:
        return  # Timing decides which weights draw each token.
    if not is_float32(config) and config.engine.max_sequences > 1:
        return  # Timing decides the batches, and in 16 bits their rounding tips draws.
    assert runs.consumed(other) == runs.consumed(run.path)
    tolerance = 0 if config.deterministic else 5e-5
    torch.testing.assert_close(runs.final_weights(other), runs.final_weights(run.path), atol=tolerance, rtol=0)


@torch.no_grad()
def assert_exports(config, run, folder):
    """transformers and PEFT give each export the log-probs that Treadle gives the last checkpoint."""
    tokens = runs.records(run.path)[-1]["tokens"]
    row = tiny.row(tokens[:1], tokens[1:])
    learner = treadle.LocalLearner(treadle.load_model(config.model, device="cpu", quantize=config.quantize))
    learner.load(run.path / f"checkpoints/step-{STEPS:06}")
    (trained,) = learner.forward([row]).logprobs
    (untrained,) = learner.forward([row], adapter=None).logprobs
    assert abs(trained - untrained).max() > 10 * EXPORT_TOLERANCE

    models = [families.oracle(treadle.export(run.path, folder / "merged", merge=True, dtype="float32"))]
    if config.lora.rank and not config.quantize:
        adapter = treadle.export(run.path, folder / "adapter")
        models.append(peft.PeftModel.from_pretrained(families.oracle(config.model), adapter))
    for model in models:
        np.testing.assert_allclose(tiny.oracle_logprobs(model, tokens), trained, atol=EXPORT_TOLERANCE, rtol=0)


def test_each_variant_is_a_valid_setting_alone(rows, choices):
    """One that was misspelled would be refused in every draw, and so never tried."""
    base = BASE | {"model": "any", "reward": checksum, "data": {"train": rows}}
    default = treadle.load_config(base)
    for variants in choices.values():
        for variant in variants:
            assert treadle.load_config(base, variant) != default


@pytest.mark.parametrize("seed", range(DRAWS), ids="seed{}".format)
def test_a_combination_is_refused_at_the_start_or_runs_resumes_and_exports(seed, rows, choices, tmp_path):
    generator = random.Random(seed)
    name, model = make_model(generator, tmp_path / "model")
    out = str(tmp_path / "run")
    base = BASE | {"model": model, "reward": checksum, "data": {"train": rows}, "out": out, "seed": seed}
    if seed % 5 == 4:  # Supervised training refuses most features, so as one of them it would hardly ever run.
        base |= SUPERVISED
        choices = {feature: choices[feature] for feature in SUPERVISED_FEATURES}
    for _ in range(MOST_REFUSALS):
        overrides = draw(generator, choices)
        print(f"Trying {name} with {overrides}")
        if run := train_unless_refused(base, overrides):
            break
    else:
        pytest.fail("Every combination was refused.")
    config = treadle.load_config(base, overrides)
    assert_small_gap(config, run)
    assert_resumes(config, run, tmp_path / "resumed")
    assert_exports(config, run, tmp_path)
