"""Architectures that the decoder lacks, with transformers and PEFT as the oracles."""

import asyncio
import json
import pickle
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import peft
import pytest
import tiny
import torch
import transformers
from engines import inner_nodes

import treadle
from treadle import LearnerConfig, LoraConfig, SamplingParams, TreadleError
from treadle.chat import Chat
from treadle.engine.config import EngineConfig
from treadle.engine.request import Request
from treadle.engine.static_batching import StaticBatchEngine
from treadle.exports.exporting import export
from treadle.learner.policy import read_weights
from treadle.model.peft_files import write_peft
from treadle.run.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SHAPES = {
    "gpt2": {"resid_pdrop": 0.5, "attn_pdrop": 0.5},
    "gemma2": {"sliding_window": 6, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "cohere": {"logit_scale": 0.25},
    "mamba": {"state_size": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16, "partial_rotary_factor": 0.5},
    "qwen2_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
}
EVERYTHING = LoraConfig(rank=2, alpha=4, targets=("attention", "mlp", "lm_head"))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}

    def folder(family):
        if family not in made:
            made[family] = tiny.make_model(tmp_path_factory.mktemp(family), family, **SHAPES[family])
        return made[family]

    return folder


def oracle(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


@pytest.mark.parametrize("family", SHAPES)
def test_samples_scores_and_gradients_are_those_of_peft(folders, family, tmp_path):
    model = treadle.load_model(folders(family))
    learner = tiny.disturb(treadle.LocalLearner(model, EVERYTHING, LearnerConfig(token_budget=60, recompute=True)))
    write_peft(learner.publish(), folders(family), tmp_path)
    reference = peft.PeftModel.from_pretrained(oracle(folders(family)), tmp_path, is_trainable=True).eval()

    engine = StaticBatchEngine(model.decoder, EngineConfig(prefill_tokens=24))
    engine.update_weights(learner.publish())
    requests = [
        Request(
            tiny.random_tokens(length, length), SamplingParams(n=2, max_tokens=most, seed=1, stop_ids=()), model.chat
        )
        for length, most in ((3, 7), (20, 2), (11, 5))
    ]
    for request in requests:
        engine.add(request)
    while engine.busy:
        engine.step()
    pairs = [(request.prompt, sample) for request in requests for sample in request.future.result()]
    rows = [tiny.row(prompt, sample.tokens) for prompt, sample in pairs]
    result = learner.forward_backward(rows, lambda scores: (scores.logprobs.sum(), {}))
    for (prompt, sample), scored in zip(pairs, result.logprobs, strict=True):
        expected = tiny.oracle_logprobs(reference, prompt + sample.tokens)[len(prompt) :]
        np.testing.assert_allclose(sample.logprobs, expected.detach(), atol=1e-4)
        np.testing.assert_allclose(scored[len(prompt) :], expected.detach(), atol=1e-4)
        expected.sum().backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in reference.parameters() if p.grad is not None])
    assert learner.optim_step(treadle.AdamStep()) == pytest.approx(float(norm), rel=1e-3)
    assert model.decoder.arch.caches


@pytest.mark.parametrize(("family", "rank"), [("gpt2", 2), ("gpt2", 0), ("qwen2_moe", 0)])
def test_a_run_has_no_gap_and_its_exports_load(folders, family, rank, run_config, tmp_path):
    lora = {"rank": rank, "targets": EVERYTHING.targets}
    treadle.train(run_config | {"model": folders(family), "steps": 2, "lora": lora})
    run = RunFolder(run_config["out"])
    steps = tiny.read_lines((run.path / "metrics.jsonl").read_text())
    assert max(step["gap/mean_abs"] for step in steps if step["step"]) < 1e-4

    tokens = tiny.random_tokens(12)
    with closing(treadle.NativeSampler(treadle.load_model(folders(family)))) as sampler:
        sampler.update_weights(read_weights(run.checkpoint(2), 2))
        (trained,) = asyncio.run(sampler.sample(tokens, SamplingParams(max_tokens=0, prompt_logprobs=True)))
    exported = [oracle(export(run.path, tmp_path / "merged", merge=True))]
    if rank:
        adapter = export(run.path, tmp_path / "adapter")
        assert json.loads((adapter / "adapter_config.json").read_text())["fan_in_fan_out"]
        exported.append(peft.PeftModel.from_pretrained(oracle(folders(family)), adapter))
    for model in exported:
        np.testing.assert_allclose(
            tiny.oracle_logprobs(model, tokens)[1:].detach(), trained.prompt_logprobs[1:], atol=1e-4
        )
    untrained = tiny.oracle_logprobs(oracle(folders(family)), tokens)[1:].detach()
    assert abs(untrained.numpy() - trained.prompt_logprobs[1:]).max() > 1e-2


def test_dropout_is_off_and_one_line_says_that_this_is_slower(folders, caplog):
    learner, rows = treadle.LocalLearner(treadle.load_model(folders("gpt2"))), [tiny.row([5, 6], [7, 8, 9])]
    (line,) = [record.getMessage() for record in caplog.records if record.name.startswith("treadle")]
    assert "slower" in line and "'gpt2'" in line
    first = learner.forward_backward(rows, lambda scores: (scores.logprobs.sum(), {}))
    np.testing.assert_allclose(first.logprobs, learner.forward(rows).logprobs, atol=1e-6)


def test_a_prompt_is_read_once_and_ended_rows_cost_nothing(folders):
    model = treadle.load_model(folders("gpt2"))
    engine, prompt = StaticBatchEngine(model.decoder, EngineConfig()), tiny.random_tokens(30)
    short, long, cancelled = (
        Request(prompt, SamplingParams(n=4, max_tokens=most, stop_ids=()), model.chat) for most in (2, 6, 50)
    )
    for request in (short, long, cancelled):
        engine.add(request)
    engine.step()
    cancelled.future.cancel()
    engine.update_weights(treadle.LocalLearner(model).publish(7))
    while engine.busy:
        engine.step()
    assert engine.computed_tokens == 30 + sum(len(inner_nodes(each.future.result())) for each in (short, long))
    assert long.future.result()[0].versions == [0, 7, 7, 7, 7, 7]


def test_targets_map_onto_other_names_or_say_why_not(folders):
    model = treadle.load_model(folders("gpt2"))
    names = treadle.LocalLearner(model, LoraConfig(targets=("o_proj", "up_proj"))).publish().tensors
    assert {".".join(name.split(".")[5:7]) for name in names} == {"attn.c_proj", "mlp.c_fc"}
    for target, message in (("q_proj", "c_attn holds k_proj, q_proj, v_proj as one"), ("experts", "no such layers")):
        with pytest.raises(TreadleError, match=message):
            treadle.LocalLearner(model, LoraConfig(targets=("mlp", target)))


def test_remote_code_runs_only_when_it_is_asked_for(folders, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, witness = Path(shutil.copytree(folders("gpt2"), tmp_path / "own")), tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(witness)!r}, 'w').close()\n"
        "class Config(transformers.GPT2Config):\n    model_type = 'own'\n"
        "class Model(transformers.GPT2LMHeadModel):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    with pytest.raises(TreadleError, match="remote_code = true"):
        treadle.load_model(str(folder))
    assert not witness.exists()
    chat = pickle.loads(pickle.dumps(Chat(str(folder), remote_code=True)))
    assert type(treadle.load_model(chat).decoder.model).__name__ == "Model"
    assert witness.exists()


def test_a_model_that_sees_ahead_is_refused(tmp_path):
    with pytest.raises(TreadleError, match="not a causal language model"):
        treadle.load_model(tiny.make_model(tmp_path, "bert"))
