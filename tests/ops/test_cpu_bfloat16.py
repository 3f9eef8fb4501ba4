"""bfloat16 on a CPU, with oneDNN's products for a processor that has AMX and with Treadle's own for others."""

import pytest
import runs
import torch

import treadle
from treadle.model.layers.parts import Projection
from treadle.ops.cpu.matrices import OneDnnMatrix, PackedMatrix
from treadle.ops.resolving import describe
from treadle.runtime.hub import read_json


@pytest.fixture(params=[False, True], ids=["emulated", "native"])
def quick(request, monkeypatch):
    if request.param and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN cannot even emulate bfloat16 on this processor.")
    for check in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"):
        monkeypatch.setattr(torch.cpu, check, lambda: request.param)
    return request.param


def test_it_has_the_kernels_and_packed_products(tiny_folder, quick, caplog):
    decoder = treadle.load_model(tiny_folder, device="cpu", dtype="bfloat16").decoder
    assert set(describe(decoder.ops).values()) == {"C"} and not caplog.messages
    weight = next(layer for layer in decoder.modules() if isinstance(layer, Projection)).weight
    matrix = decoder.ops.matrix(weight, constant=True)
    assert type(matrix) is (OneDnnMatrix if quick else PackedMatrix)
    for rows in (1, 9, 300):
        x, dy, bias = (torch.randn(size).bfloat16() for size in ((rows, weight.shape[1]), (rows, len(weight)), 1))
        bias = bias.repeat(len(weight))
        wanted = x.float() @ weight.float().T + bias, dy.float() @ weight.float()
        for result, exact in zip((matrix.product(x, bias), matrix.input_gradient(dy)), wanted, strict=True):
            torch.testing.assert_close(result, exact.bfloat16(), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("deterministic", [False, True])
def test_fastest_is_bfloat16_only_where_that_is_quick(run_config, quick, deterministic):
    run = treadle.train(run_config, {"dtype": "fastest", "deterministic": deterministic, "steps": 2})
    assert read_json(run.path / "device.json")["dtype"] == ("bfloat16" if quick and not deterministic else "float32")
    assert all(line["gap/mean_abs"] < 0.02 and line["train/grad_norm"] > 0 for line in runs.steps(run))


def test_a_server_takes_a_config_that_asks_for_the_fastest(run_config):
    assert treadle.load_config(
        run_config, {"device": "auto", "dtype": "fastest", "server": "http://127.0.0.1:1"}
    ).server
