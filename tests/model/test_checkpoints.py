"""Whatever transformers and PEFT load gives the same log-probs here, or is refused by name."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import tiny
import torch
from model.test_families import edit_config, edit_weights
from safetensors.torch import save_file

import treadle
from treadle import TreadleError
from treadle.model.peft_files import PLAIN_OPTIONS, read_peft

TOKENS = tiny.random_tokens(24)
TIED = {"tie_word_embeddings": True}
WITH_EXPERTS = ("qwen3_moe", "mixtral", "olmoe", "granitemoe")
EXPERTS = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}


def logprobs(folder, lora=None):
    learner = treadle.LocalLearner(treadle.load_model(str(folder), device="cpu"), lora)
    return learner.forward([tiny.row(TOKENS[:1], TOKENS[1:])]).logprobs[0]


def assert_same(folder, reference, lora=None):
    np.testing.assert_allclose(logprobs(folder, lora), tiny.oracle_logprobs(reference, TOKENS).detach(), atol=5e-5)


def own_head(tensors):
    tensors["lm_head.weight"] = torch.randn_like(tensors["model.embed_tokens.weight"])


def as_in_memory(folder):
    save_file(
        {name: each.clone() for name, each in tiny.oracle(folder).state_dict().items()}, folder / "model.safetensors"
    )


def without_prefix(tensors):
    for name in list(tensors):
        tensors[name.removeprefix("model.")] = tensors.pop(name)


def stale_shards(folder):
    older = tiny.make_model(folder / "older", shard_size="20KB", edit=lambda model: model.model.norm.weight.mul_(2))
    for path in Path(older).glob("model*"):
        shutil.move(path, folder)


def renamed_file(folder):
    (folder / "model.safetensors").rename(folder / "other.safetensors")
    edit_config(folder, transformers_weights="other.safetensors")


def weights(change):
    return lambda folder: edit_weights(folder, change)


def config(**changes):
    return lambda folder: edit_config(folder, **changes)


SAVED = {
    "a tied config with a head of its own": ("llama", TIED, weights(own_head), "not its embedding"),
    "a tied pair stored twice": ("llama", TIED, as_in_memory, ""),
    "only the head of a tied pair": (
        "llama", TIED, weights(lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")})), ""
    ),
    "a value head": ("llama", {}, weights(lambda t: t.update({"v_head.summary.weight": torch.ones(1, 32)})), "v_head"),
    "a value head, through transformers": (
        "gemma2", {}, weights(lambda t: t.update({"score.weight": torch.ones(1, 32)})), "score.weight"
    ),
    "no model around the layers": ("qwen2", TIED, weights(without_prefix), ""),
    "a stale index": ("llama", {}, stale_shards, ""),
    "a file that the config names": ("llama", {}, renamed_file, ""),
    **{f"{kind}'s experts fused": (kind, EXPERTS, as_in_memory, "") for kind in WITH_EXPERTS},
    "another family's clipping": ("llama", {}, config(clip_qkv=0.1), "clip_qkv"),
    "another family's bias": ("mistral", {}, config(attention_bias=True), "attention_bias"),
    "another family's gates": ("mixtral", EXPERTS, config(norm_topk_prob=False), "norm_topk_prob"),
    "another family's layer types": (
        "mixtral", EXPERTS, config(sliding_window=5, layer_types=["full_attention", "sliding_attention"]), "layer_types"
    ),
    "Mistral's alternating windows": (
        "mistral", {}, config(sliding_window=5, layer_types=["full_attention", "sliding_attention"]), ""
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", SAVED)
def test_a_checkpoint_loads_as_in_transformers_and_what_is_left_out_is_named(name, tmp_path, caplog):
    family, shape, change, mentioned = SAVED[name]
    change(Path(tiny.make_model(tmp_path, family, **shape)))
    assert_same(tmp_path, tiny.oracle(tmp_path))
    assert mentioned in "".join(record.getMessage() for record in caplog.records if record.name.startswith("treadle"))


def test_an_option_that_only_the_models_own_code_may_read_is_refused(tmp_path):
    edit_config(Path(tiny.make_model(tmp_path)), clip_qkv=0.1, auto_map={"AutoModelForCausalLM": "own.Model"})
    with pytest.raises(TreadleError, match=r"sets clip_qkv, which neither.*remote_code = true"):
        treadle.load_model(str(tmp_path), device="cpu")


def test_what_published_configs_repeat_of_the_computation_passes_in_silence(tmp_path, caplog):
    stock = {"full_attn_mod": 1, "output_gate_type": "swish", "norm_topk_prob": True, "attention_bias": True}
    edit_config(Path(tiny.make_model(tmp_path, "qwen2")), **stock)
    assert_same(tmp_path, tiny.oracle(tmp_path))
    assert [record for record in caplog.records if record.name.startswith("treadle")] == []


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (config(is_causal=False), "is_causal"),
        (weights(lambda t: t.update({"model.norm.weight": t["model.norm.weight"].to(torch.int8)})), "torch.int8"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "holds an adapter"),
    ],
)
def test_a_checkpoint_that_would_be_misread_is_refused(change, fault, tmp_path):
    change(Path(tiny.make_model(tmp_path)))
    with pytest.raises(TreadleError, match=fault):
        treadle.load_model(str(tmp_path))


def as_modelopt(tensors):
    name = "model.layers.0.mlp.up_proj.weight"
    tensors[f"{name}_scale"] = tensors[name].abs().max() / 448
    tensors[name] = (tensors[name] / tensors[f"{name}_scale"]).to(torch.float8_e4m3fn)


@pytest.mark.parametrize("family", ["llama", "smollm3", "gemma2"])
@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (as_modelopt, "up_proj.weight.*unquantized"),
        (lambda t: t.update({"model.layers.0.mlp.up_proj.bias": torch.ones(48)}), "up_proj.bias, which has no place"),
        (lambda t: t.update({"model.layers.2.mlp.up_proj.weight": torch.ones(48, 32)}), "layers.2.*no place"),
    ],
    ids=["ModelOpt's FP8", "a bias", "a layer"],
)
def test_no_tensor_of_the_language_model_is_left_unread(family, change, fault, tmp_path):
    edit_weights(Path(tiny.make_model(tmp_path, family)), change)
    with pytest.raises(TreadleError, match=fault):
        treadle.load_model(str(tmp_path))


def test_the_masks_that_older_versions_saved_are_no_fault(tmp_path):
    saved = {"transformer.h.0.attn.bias": torch.ones(4, 4).bool(), "transformer.h.0.attn.masked_bias": torch.ones(1)}
    edit_weights(Path(tiny.make_model(tmp_path, "gpt2")), lambda tensors: tensors.update(saved))
    assert_same(tmp_path, tiny.oracle(tmp_path))


@pytest.mark.parametrize("rank", [0, 4])
def test_a_head_of_its_own_survives_training_and_export(run_config, tmp_path, rank):
    edit_weights(folder := Path(tiny.make_model(tmp_path / "base", **TIED)), own_head)
    run = treadle.train(
        run_config, {"model": str(folder), "steps": 1, "lora.rank": rank, "optimizer.lr": 1e-9}, quiet=True
    )
    assert_same(folder, tiny.oracle(treadle.export(run.path, tmp_path / "export", merge=True)))


def save_adapter(base, folder, **options):
    options = {"r": 4, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj"]} | options
    model = peft.get_peft_model(tiny.oracle(base), peft.LoraConfig(task_type="CAUSAL_LM", **options))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1 * parameter.requires_grad)
    model.save_pretrained(folder)
    return treadle.LoraConfig(rank=4, targets=options["target_modules"], init=str(folder))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, {"target_modules": ["q_proj", "lm_head"]}),
        (TIED, {"target_modules": ["q_proj", "lm_head"]}),
        ({}, {"init_lora_weights": "gaussian", "lora_dropout": 0.5}),
        ({}, {"init_lora_weights": "orthogonal", "bias": "lora_only"}),
    ],
)
def test_an_adapter_loads_as_in_peft(tmp_path, shape, options):
    base = tiny.make_model(tmp_path / "base", **shape)
    lora = save_adapter(base, tmp_path / "adapter", **options)
    assert_same(base, peft.PeftModel.from_pretrained(tiny.oracle(base), lora.init).eval(), lora)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"init_lora_weights": "pissa_niter_2"}, "pissa_niter_2"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"use_rslora": True}, "use_rslora"),
        ({"use_dora": True}, "use_dora"),
        ({"alpha_pattern": {"q_proj": 16}}, "alpha_pattern"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "bias is 'all'"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
    ],
)
def test_an_adapter_with_other_arithmetic_is_refused_by_name(tmp_path, options, fault):
    base = tiny.make_model(tmp_path / "base", attention_bias=True)
    with pytest.raises(TreadleError, match=fault):
        logprobs(base, save_adapter(base, tmp_path / "adapter", **options))


def test_every_option_that_peft_sets_by_default_is_known_and_any_new_one_is_refused(tiny_folder, tmp_path):
    defaults = peft.LoraConfig()
    assert {field.name for field in dataclasses.fields(defaults) if getattr(defaults, field.name)} <= PLAIN_OPTIONS
    save_adapter(tiny_folder, tmp_path)
    saved = json.loads((file := tmp_path / "adapter_config.json").read_text())
    for change, fault in (
        ({"use_next_idea": True}, "use_next_idea"),
        ({"target_modules": ["q_proj"]}, "v_proj.*leave"),
    ):
        file.write_text(json.dumps(saved | change))
        with pytest.raises(TreadleError, match=fault):
            read_peft(tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_carries_another_head_is_refused(tiny_folder, tmp_path):
    other = tiny.make_model(tmp_path / "other", edit=lambda model: model.lm_head.weight.mul_(2))
    with pytest.raises(TreadleError, match=r"lm_head\.base_layer\.weight, which is neither"):
        logprobs(tiny_folder, save_adapter(other, tmp_path / "adapter", target_modules=["lm_head"]))
