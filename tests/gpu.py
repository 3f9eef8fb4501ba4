"""The CUDA operators: on a GPU where there is one, and else in Triton's interpreter."""

import os

import pytest
import torch

import treadle

if not os.environ.get("CI"):
    pytest.importorskip("triton", reason="The CUDA kernels need Triton.")

from treadle.ops.gpu.fused import FusedOps

INTERPRETED = os.environ["TRITON_INTERPRET"] == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
HALF = torch.float16 if INTERPRETED else torch.bfloat16  # The interpreter computes with numpy, which has no bfloat16.


def load(folder, exact=False, dtype=torch.float32):
    model = treadle.load_model(folder, device=DEVICE.type, dtype="float32", plain=True)
    ops = FusedOps(exact=exact)
    for module in model.decoder.modules():
        module.ops = ops
    for weight in model.decoder.parameters():
        weight.data = weight.data.to(dtype)
    model.decoder.dtype = dtype
    return model
