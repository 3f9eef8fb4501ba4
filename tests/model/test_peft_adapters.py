"""What PEFT writes for a family is a start for training here, and what is written here loads in PEFT."""

from contextlib import closing
from pathlib import Path

import families
import numpy as np
import peft
import pytest
import tiny
import torch
import towers
import transformers
from safetensors.torch import load_file, save_file
from tiny_vision import asking, picture

import treadle
from treadle.config.adapter import with_adapters_shape
from treadle.model.peft_files import write_peft

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENS = tiny.random_tokens(16)
ATTENTION = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
ALL = {"target_modules": "all-linear"}
EXPERTS = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


def make(folder, name):
    if name in families.SHAPES:
        return families.make(folder, name)
    if name in towers.SHAPES:
        return towers.make(folder, name)
    return tiny.make_model(folder, name, **(EXPERTS if name in ("qwen3_moe", "mixtral") else {}))


def trained_by_peft(model, folder, options):
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=4, **options))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1 * parameter.requires_grad)
    model.save_pretrained(folder)
    return model.eval()


def starting_from(model, folder):
    lora = with_adapters_shape({"lora": {"init": str(folder)}})["lora"]
    return treadle.LocalLearner(model, treadle.LoraConfig(**lora))


def assert_same(learner, reference):
    (ours,) = learner.forward([tiny.row(TOKENS[:1], TOKENS[1:])]).logprobs
    np.testing.assert_allclose(ours, tiny.oracle_logprobs(reference, TOKENS).detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, ATTENTION) for name in ("qwen3.5", "lfm2", "gemma3")),
        *((name, ALL) for name in ("qwen3.5", "lfm2", "gemma 4", "qwen3.5 with experts", "deepseek-v3", "gpt-oss")),
        *((name, ALL) for name in ("qwen3_moe", "mixtral", "gpt2", "qwen3_vl", "gemma4")),
        ("llama", ATTENTION | {"layers_to_transform": [1]}),
        ("phi-3", {"target_modules": ["qkv_proj"]}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj"]}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_adapter_goes_from_peft_through_a_checkpoint_and_back(name, options, tmp_path):
    base = make(tmp_path / "base", name)
    reference = trained_by_peft(families.oracle(base), tmp_path / "theirs", options)
    model = treadle.load_model(base, device="cpu")
    starting_from(model, tmp_path / "theirs").save(tmp_path / "checkpoint")
    learner = treadle.LocalLearner(model)
    learner.load(tmp_path / "checkpoint")
    assert_same(learner, reference)
    (tmp_path / "ours").mkdir()
    write_peft(learner.publish(), base, tmp_path / "ours")
    assert_same(learner, peft.PeftModel.from_pretrained(families.oracle(base), tmp_path / "ours").eval())
    assert_same(starting_from(model, tmp_path / "ours"), reference)


def test_an_adapter_of_the_text_model_alone_loads_on_the_whole_one(tmp_path):
    base = towers.make(tmp_path / "base", "qwen3_5")
    reference = trained_by_peft(transformers.AutoModelForCausalLM.from_pretrained(base), tmp_path / "theirs", ALL)
    assert_same(starting_from(treadle.load_model(base, device="cpu"), tmp_path / "theirs"), reference)


def test_an_adapter_of_the_tower_is_applied_to_images_and_exported(run_config, tmp_path):
    base, image = towers.make(tmp_path / "base", "gemma3"), picture(0)
    reference = trained_by_peft(families.oracle(base), theirs := tmp_path / "theirs", ATTENTION)
    as_in_version_4 = {
        name.replace("model.vision_tower.", "vision_tower.vision_model.").replace(
            "model.language_model.", "language_model.model."
        ): tensor
        for name, tensor in load_file(theirs / "adapter_model.safetensors").items()
    }
    save_file(as_in_version_4, theirs / "adapter_model.safetensors")
    model = treadle.load_model(base, device="cpu")
    learner, row = starting_from(model, theirs), tiny.row(model.chat.encode(asking(image)), [7, 8], images=(image,))
    learner.forward([row], adapter=None)  # The features that this leaves in the cache are not the adapter's.
    expected = towers.oracle_logprobs(reference, base, row.tokens, row.images).detach()[row.mask]
    np.testing.assert_allclose(learner.forward([row]).logprobs[0][row.mask], expected, atol=1e-4)
    with closing(treadle.NativeSampler(model)) as sampler:
        sampler.update_weights(learner.publish())
        params = treadle.SamplingParams(max_tokens=0, prompt_logprobs=True, images=row.images)
        (sample,) = sampler.submit(row.tokens.tolist(), params).result()
    np.testing.assert_allclose(sample.prompt_logprobs[-2:], expected, atol=1e-4)

    for steps in (1, 2):
        changes = {"model": base, "steps": steps, "lora": {"init": str(theirs)}}
        run = treadle.train(run_config | changes, {"optimizer.lr": 0}, quiet=True)
    whole = families.oracle(treadle.export(run.path, tmp_path / "whole", merge=True))
    adapted = peft.PeftModel.from_pretrained(families.oracle(base), treadle.export(run.path, tmp_path / "adapter"))
    for each in (whole, adapted):
        exported = towers.oracle_logprobs(each, base, row.tokens, row.images).detach()[row.mask]
        np.testing.assert_allclose(exported, expected, atol=1e-4)


def test_targets_that_contradict_the_adapter_are_refused_and_so_is_a_layer_that_the_model_lacks(
    tiny_folder, tiny_model, tmp_path
):
    trained_by_peft(tiny.oracle(tiny_folder), tmp_path, ATTENTION)
    shape = {"rank": 2, "alpha": 4, "init": str(tmp_path)}
    treadle.LocalLearner(tiny_model, treadle.LoraConfig(**shape))
    for targets in (["q_proj"], ["attention", "mlp"]):
        with pytest.raises(treadle.TreadleError, match=r"lora.init adapts \['attention'\]"):
            treadle.LocalLearner(tiny_model, treadle.LoraConfig(targets=targets, **shape))
    file = Path(tmp_path, "adapter_model.safetensors")
    save_file({name.replace(".1.", ".2."): each.clone() for name, each in load_file(file).items()}, file)
    with pytest.raises(treadle.TreadleError, match=r"layers\.2.*no place"):
        treadle.LocalLearner(tiny_model, treadle.LoraConfig(**shape))
