"""The decoder against transformers, through the engine and through the learner."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import treadle
from treadle import SamplingParams, TreadleError

pytestmark = pytest.mark.quick

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 2.0}
WINDOW_FROM_LAYER_1 = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
SHAPES = {
    "llama": ("llama", {}),
    "llama tied": ("llama", {"tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama sharded": ("llama", {"shard_size": "20KB"}),
    "llama without grouped heads": ("llama", {"num_key_value_heads": 4}),
    "llama3 rope": ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}}),
    "dynamic rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 500.0, "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": 9, "head_dim": 8}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2 with a window": ("qwen2", WINDOW_FROM_LAYER_1),
    "qwen3": ("qwen3", {"attention_bias": True, **WINDOW_FROM_LAYER_1}),
    "qwen3 yarn": ("qwen3", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}}),
    "granite": ("granite", {"tie_word_embeddings": True, **GRANITE}),
}


def assert_matches_transformers(folder, prompt, tolerance, **loading):
    model = treadle.load_model(folder, device="cpu", **loading)
    params = SamplingParams(n=3, max_tokens=12, temperature=0.7, seed=0, stop_ids=(), prompt_logprobs=True)
    samples = treadle.NativeSampler(model, treadle.EngineConfig(prefill_tokens=16)).submit(prompt, params).result()
    rows = [tiny.row(prompt, sample.tokens, temperature=0.7) for sample in samples]
    reference, vocab = tiny.oracle(folder).requires_grad_(False), model.chat.vocab_size
    for sample, row, scored in zip(samples, rows, treadle.LocalLearner(model).forward(rows).logprobs, strict=True):
        expected = tiny.oracle_logprobs(reference, row.tokens, 0.7, vocab)[len(prompt) :]
        np.testing.assert_allclose(sample.logprobs, expected, atol=tolerance)
        np.testing.assert_allclose(scored[len(prompt) :], expected, atol=tolerance)
    expected = tiny.oracle_logprobs(reference, prompt, 1.0, vocab)
    np.testing.assert_allclose(samples[0].prompt_logprobs[1:], expected[1:], atol=tolerance)


@pytest.mark.parametrize("plain", [False, True], ids=["fast", "plain"])
@pytest.mark.parametrize("name", SHAPES)
def test_family_matches_transformers(name, plain, tmp_path):
    family, shape = SHAPES[name]
    assert_matches_transformers(tiny.make_model(tmp_path, family, **shape), tiny.random_tokens(40), 5e-5, plain=plain)


@pytest.mark.slow
def test_real_model_matches_transformers():
    from treadle.chat import Chat

    assert_matches_transformers(tiny.REAL_MODEL, Chat(tiny.REAL_MODEL).encode("What is the capital of France?"), 2e-4)


def test_bfloat16_stays_close(tiny_folder):
    assert_matches_transformers(tiny_folder, tiny.random_tokens(20), 0.2, dtype="bfloat16")


def test_rows_past_the_tokenizer_are_never_sampled(tmp_path):
    def favour_padding(model):
        model.lm_head.weight[tiny.VOCAB :] *= 100

    folder = tiny.make_model(tmp_path, vocab_size=tiny.VOCAB + 60, edit=favour_padding)
    prompt = tiny.random_tokens(10)
    assert tiny.oracle_distribution(tiny.oracle(folder), prompt)[-1].argmax() >= tiny.VOCAB
    sampler = treadle.NativeSampler(treadle.load_model(folder))
    for temperature in (0.0, 1.0):
        samples = sampler.submit(prompt, SamplingParams(n=8, max_tokens=20, temperature=temperature)).result()
        assert max(token for sample in samples for token in sample.tokens) < tiny.VOCAB
    assert_matches_transformers(folder, prompt, 5e-5)


def test_settings_in_the_model_folder_are_not_applied(tmp_path, tiny_model):
    folder = tiny.make_model(tmp_path, attention_dropout=0.5)
    shipped = {"do_sample": True, "repetition_penalty": 5.0, "top_k": 2, "temperature": 0.1, "eos_token_id": [1, 2]}
    (tmp_path / "generation_config.json").write_text(json.dumps(shipped))
    model, prompt, params = treadle.load_model(folder), tiny.random_tokens(10), SamplingParams(max_tokens=30, seed=3)
    (sample,), (clean,) = (treadle.NativeSampler(each).submit(prompt, params).result() for each in (model, tiny_model))
    assert sample == clean
    learner, rows = treadle.LocalLearner(model), [tiny.row(prompt, sample.tokens)]
    first, second = (learner.forward_backward(rows, lambda s: (s.logprobs.sum(), {})).logprobs[0] for _ in range(2))
    assert np.array_equal(first, second)
    np.testing.assert_allclose(first[len(prompt) :], sample.logprobs, atol=2e-5)


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_weights(f, lambda t: t.pop("model.norm.weight")), "lacks 1 .* model.norm.weight"),
        (lambda f: edit_weights(f, lambda t: t.update(extra=torch.ones(1))), "holds extra"),
        (lambda f: edit_config(f, intermediate_size=64), r"needs \["),
        (lambda f: edit_config(f, quantization_config={"bits": 4}), "quantized"),
        (lambda f: (f / "model.safetensors").write_bytes(b"half a download"), "damaged"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "pickles are never loaded"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
    ],
)
def test_a_broken_checkpoint_is_named(damage, message, tmp_path):
    damage(Path(tiny.make_model(tmp_path)))
    with pytest.raises(TreadleError, match=message):
        treadle.load_model(str(tmp_path))
