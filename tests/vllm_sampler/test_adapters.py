"""Weights that vLLM would ignore."""

from contextlib import closing
from dataclasses import replace

import families
import pytest
import tiny
import torch
from safetensors.torch import load_file

import treadle
from treadle import LoraConfig, TreadleError
from treadle.vllm.adapter_proof import prove_adapter
from treadle.vllm.snapshots import WeightCopies


def test_a_sampler_that_ignores_one_kind_of_layer_is_found_out(tiny_model):
    class Ignoring(treadle.NativeSampler):
        def update_weights(self, weights):
            tensors = {name: tensor * ("down_proj" not in name) for name, tensor in weights.tensors.items()}
            super().update_weights(replace(weights, tensors=tensors))

    adapter = treadle.LocalLearner(tiny_model).publish()
    with closing(treadle.NativeSampler(tiny_model)) as sound, closing(Ignoring(tiny_model)) as ignoring:
        prove_adapter(sound, adapter)
        with pytest.raises(TreadleError, match=r"this model's mlp.down_proj\. Set"):
            prove_adapter(ignoring, adapter)


def test_mixtrals_experts_get_the_names_that_vllm_knows(tmp_path):
    model = treadle.load_model(tiny.make_model(tmp_path / "mixtral", "mixtral", num_local_experts=4), device="cpu")
    adapter = treadle.LocalLearner(model, LoraConfig(rank=2, targets=("experts",))).publish()
    copy = WeightCopies(model.chat, tmp_path, 2).take(adapter, torch.float32, on_disk=True, in_memory=False)
    names = load_file(copy.folder / "adapter_model.safetensors").keys()
    assert len(names) == len(adapter.tensors) and all(".block_sparse_moe.experts." in name for name in names)


def test_a_whole_model_goes_under_its_checkpoints_names(tmp_path):
    model = treadle.load_model(folder := families.make(tmp_path / "deepseek", "deepseek-v3"), device="cpu")
    weights = treadle.LocalLearner(model, LoraConfig(rank=0)).publish()
    copy = WeightCopies(model.chat, tmp_path, 0).take(weights, torch.float32, on_disk=False, in_memory=True)
    stored = load_file(f"{folder}/model.safetensors")
    torch.testing.assert_close(copy.tensors, {name: each for name, each in stored.items() if "correction" not in name})
