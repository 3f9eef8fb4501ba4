"""Quantised bases: rounded as they load, or published so, against the libraries that write them."""

import json
from dataclasses import replace
from pathlib import Path

import families
import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import treadle
from treadle import LoraConfig, SamplingParams, TreadleError
from treadle.ops.codes import Codes
from treadle.ops.quantized import QuantizedMatrix
from treadle.run.folder import RunFolder
from treadle.run.targets import find_target

PROMPT = tiny.random_tokens(60)
ROW = tiny.row(PROMPT[:3], PROMPT[3:])
WIDE = {"hidden_size": 64, "intermediate_size": 128}


def scores(model, **adapter):
    return treadle.LocalLearner(model).forward([ROW], **adapter).logprobs[0]


def held_bytes(decoder):
    coded = {layer.matrix for layer in decoder.adaptable() if isinstance(layer.matrix, QuantizedMatrix)}
    parts = [part for matrix in coded | {decoder._coded_embedding} - {None} for part in matrix.parts]
    return sum(part.nbytes for part in parts) + sum(p.nbytes for p in decoder.parameters() if not p.is_meta)


@pytest.mark.parametrize("bits", [4, 8])
def test_rounding_is_off_by_half_a_step_at_most(bits):
    weight = torch.randn(9, 192, generator=torch.Generator().manual_seed(0)) * torch.logspace(-6, 3, 9)[:, None]
    weight[0], weight[1] = 0, weight[1].abs()
    codes = Codes.rounding(weight, bits)
    error, groups = (each.unflatten(1, (-1, 64)) for each in (codes.widened(torch.float32) - weight, weight))
    step = (groups.amax(-1).clamp(min=0) - groups.amin(-1).clamp(max=0)) / (2**bits - 1)
    assert (error.abs().amax(-1) <= 0.51 * step).all()


@pytest.mark.parametrize(("quantize", "most"), [("int4", 0.3), ("int8", 0.54)])
def test_the_weights_take_their_share_of_bfloat16s_bytes(quantize, most, tmp_path):
    model = treadle.load_model(tiny.make_model(tmp_path, **WIDE), dtype="bfloat16", quantize=quantize)
    assert held_bytes(model.decoder) <= most * 2 * sum(weight.numel() for weight in model.decoder.parameters())


@pytest.mark.parametrize("exact", [False, True], ids=["default", "exact"])
@pytest.mark.parametrize(
    ("name", "quantize"), [("gemma 3", "int4"), ("gpt-oss", "int8"), ("qwen3.5 with experts", "int4")]
)
def test_sampler_and_learner_agree_with_the_widened_model(name, quantize, exact, tmp_path):
    model = treadle.load_model(families.make(tmp_path, name), quantize=quantize, deterministic=exact)
    lora = LoraConfig(rank=2, targets=("attention", "lm_head", "experts" if model.decoder.arch.experts else "mlp"))
    learners = [
        tiny.disturb(treadle.LocalLearner(m, lora)) for m in (model, replace(model, decoder=model.decoder.clone()))
    ]
    sampler = treadle.NativeSampler(model)
    sampler.update_weights(learners[0].publish())
    samples = sampler.submit(PROMPT, SamplingParams(n=2, max_tokens=6, seed=0, stop_ids=())).result()
    rows, gradients = [tiny.row(PROMPT, each.tokens, routes=each.routes) for each in samples], []
    for learner, most in zip(learners, (0 if exact else 1e-4, 1e-4), strict=True):
        scored = learner.forward_backward(rows, lambda scores: (scores.logprobs.sum(), {})).logprobs
        np.testing.assert_allclose(
            [own[len(PROMPT) :] for own in scored], [s.logprobs for s in samples], atol=most, rtol=0
        )
        gradients.append(learner._policy("default").views(learner._policy("default").optimizer.gradient))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    unrounded = np.abs(scores(model) - scores(treadle.load_model(model.chat))).mean()
    assert 1e-4 < unrounded < (0.1 if quantize == "int8" else 1)


def test_a_run_has_no_gap_and_is_exported_only_with_its_rounded_base(run_config, tmp_path):
    metrics = treadle.train(run_config, {"quantize": "int4", "steps": 2}, quiet=True).metrics
    assert max(line["gap/mean_abs"] for line in metrics) < 1e-5
    learner = treadle.LocalLearner(treadle.load_model(run_config["model"], quantize="int4"))
    learner.load(RunFolder(run_config["out"]).checkpoint(2))
    merged = tiny.oracle(treadle.export(run_config["out"], tmp_path / "whole", merge=True))
    expected = tiny.oracle_logprobs(merged, ROW.tokens).detach()
    np.testing.assert_allclose(learner.forward([ROW]).logprobs[0][3:], expected[3:], atol=1e-4)
    with pytest.raises(TreadleError, match=r"rounded to int4.*--merge"):
        treadle.export(run_config["out"], tmp_path / "adapter")
    assert not (tmp_path / "adapter").exists()


def test_an_adapter_that_an_earlier_release_exported_names_its_rounded_base(tiny_folder, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": tiny_folder}))
    (tmp_path / "quantized_base.json").write_text(json.dumps({"format": 1, "model": tiny_folder, "quantize": "int4"}))
    assert find_target(str(tmp_path)).settings["quantize"] == "int4"


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"lora.rank": 0}, "frozen"), ({"cluster.learners": 2}, "one copy"), ({"engine.dtype": "bfloat16"}, "one copy")],
)
def test_what_cannot_share_the_one_copy_is_refused(run_config, settings, message):
    with pytest.raises(TreadleError, match=message):
        treadle.train(run_config, {"quantize": "int8"} | settings)


def compressed(**arguments):
    def write(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
        from compressed_tensors.quantization.utils import calculate_qparams

        scheme = QuantizationScheme(targets=["Linear"], weights=(options := QuantizationArgs(**arguments)))
        height, width = options.block_structure or (1, options.group_size or weight.shape[1])
        blocks = weight.view(-1, height, weight.shape[1] // width, width)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), options)
        layout = (
            "float-quantized"
            if options.type == "float"
            else "pack-quantized"
            if options.group_size
            else "int-quantized"
        )
        compressor = BaseCompressor.get_value_from_registry(layout)
        stored = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
        groups = {"group_0": json.loads(scheme.model_dump_json())}
        config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
        return stored, compressor.decompress(stored, scheme)["weight"], config

    return write


def fp8_blocks(weight):
    stored, widened, _ = compressed(num_bits=8, type="float", strategy="block", block_structure=[16, 16])(weight)
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    return {"weight": stored["weight"], "weight_scale_inv": stored["weight_scale"]}, widened, config


def nf4(nested):
    def write(weight):
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        codes, state = quantize_4bit(weight, blocksize=64, compress_statistics=nested, quant_type="nf4")
        stored = {"weight": codes} | {f"weight.{key}": each.clone() for key, each in state.as_dict(packed=True).items()}
        return stored, dequantize_4bit(codes, state), {"quant_method": "bitsandbytes", "load_in_4bit": True}

    return write


def words(codes, order=range(8)):
    """Eight codes of a row in each word, with the code at `order[i]` in its i-th four bits."""
    eights = codes.long().unflatten(1, (-1, 8))[..., list(order)]
    return (eights << 4 * torch.arange(8)).sum(-1).to(torch.uint32).view(torch.int32)


def by_columns(method):
    """These two are written here from their layouts: their libraries need a GPU, or an older transformers."""

    def write(weight):
        rows, groups = len(weight), weight.shape[1] // 32
        codes, zeros, scales = (
            torch.randint(16, weight.shape),
            torch.randint(1, 16, (rows, groups)),
            torch.rand(rows, groups) / 20,
        )
        widened = ((codes.view(rows, groups, 32) - zeros[..., None]) * scales.half().float()[..., None]).flatten(1)
        if method == "awq":
            stored = {
                "qweight": words(codes.T, (0, 2, 4, 6, 1, 3, 5, 7)),
                "qzeros": words(zeros.T, (0, 2, 4, 6, 1, 3, 5, 7)),
            }
        else:
            stored = {"qweight": words(codes).T, "qzeros": words(zeros.T - 1), "bias": torch.zeros(rows)}
            stored["g_idx"] = torch.arange(weight.shape[1]).int() // 32
        return stored | {"scales": scales.half().T}, widened, {"quant_method": method, "bits": 4, "group_size": 32}

    return write


WRITERS = {
    "packed int4": compressed(num_bits=4, strategy="group", group_size=32),
    "packed int4 with zeros": compressed(num_bits=4, strategy="group", group_size=32, symmetric=False),
    "packed int8": compressed(num_bits=8, strategy="group", group_size=32, symmetric=False),
    "int8 by rows": compressed(num_bits=8, strategy="channel"),
    "fp8 by rows": compressed(num_bits=8, type="float", strategy="channel"),
    "fp8 in blocks": fp8_blocks,
    "nf4": nf4(False),
    "nf4 with quantized scales": nf4(True),
    "awq": by_columns("awq"),
    "gptq": by_columns("gptq"),
}


def publish(folder, write, family="llama", change=lambda stored: stored, **shape):
    """One `k_proj` stays as it is, so that a fused layer has parts of both kinds. Returns the widened model."""
    reference = Path(tiny.make_model(folder / "widened", family, **WIDE, **shape))
    tiny.make_model(folder, family, **WIDE, **shape)
    stored, widened = {}, load_file(reference / "model.safetensors")
    for name, weight in dict(widened).items():
        if not name.endswith("_proj.weight") or "0.self_attn.k_proj" in name:
            stored[name] = weight
            continue
        parts, widened[name], options = write(weight)
        stored |= {f"{name.removesuffix('.weight')}.{part}": each for part, each in change(parts).items()}
    for path, tensors in ((folder, stored), (reference, widened)):
        save_file(
            {name: each.contiguous() for name, each in tensors.items()}, path / "model.safetensors", {"format": "pt"}
        )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": options}))
    return tiny.oracle(reference)


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    ("family", "shape"), [("llama", {}), ("glm4_moe", families.GROUPS | {"moe_intermediate_size": 64})]
)
def test_a_published_format_stays_quantized_and_gives_its_librarys_weights(kind, family, shape, tmp_path):
    expected = tiny.oracle_logprobs(publish(tmp_path, WRITERS[kind], family, **shape), ROW.tokens).detach()
    model = treadle.load_model(str(tmp_path))
    np.testing.assert_allclose(scores(model)[3:], expected[3:], atol=2e-4)
    assert held_bytes(model.decoder) < 0.6 * 4 * sum(weight.numel() for weight in model.decoder.parameters())


@pytest.mark.parametrize("rank", [2, 0])
def test_a_run_on_a_published_format_exports_a_model_that_needs_no_library(run_config, rank, tmp_path):
    publish(base := tmp_path / "base", WRITERS["awq"], "smollm3")
    metrics = treadle.train(run_config, {"model": str(base), "steps": 2, "lora.rank": rank}, quiet=True).metrics
    assert max(line["gap/mean_abs"] for line in metrics) < 1e-4
    learner = treadle.LocalLearner(treadle.load_model(str(base)))
    learner.load(RunFolder(run_config["out"]).checkpoint(2))
    merged = tiny.oracle(treadle.export(run_config["out"], tmp_path / "whole", merge=True))
    expected = tiny.oracle_logprobs(merged, ROW.tokens).detach()
    np.testing.assert_allclose(learner.forward([ROW]).logprobs[0][3:], expected[3:], atol=2e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda parts: parts | {"g_idx": parts["g_idx"].flip(0)}, "desc_act"),
        (lambda parts: {name: parts[name] for name in parts.keys() - {"qzeros"}}, "lacks .*qzeros"),
        (lambda parts: parts | {"bias": parts["bias"] + 1}, "has no place"),
    ],
)
def test_a_file_that_cannot_be_read_rightly_is_refused(change, message, tmp_path):
    publish(tmp_path, WRITERS["gptq"], change=change)
    with pytest.raises(TreadleError, match=message):
        treadle.load_model(str(tmp_path))
