"""The CUDA operators: on a GPU where there is one, and else in Triton's interpreter."""

import os

import numpy as np
import pytest
import torch

import treadle
from treadle.runtime.cards import CARDS
from treadle.runtime.device import card_of, choose_dtype

if not os.environ.get("CI"):
    pytest.importorskip("triton", reason="The CUDA kernels need Triton.")

import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from treadle.ops.gpu.fused import FusedOps

INTERPRETED = os.environ["TRITON_INTERPRET"] == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
CARD = card_of(DEVICE) or CARDS["H100"]
HALVES = sorted({choose_dtype("auto", CARD), torch.float16}, key=str)


def _teach_the_interpreter_bfloat16():
    """numpy has none, so the interpreter stores its bits. It would multiply those, and round towards zero."""
    dot, cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

    def widened(x):
        bits = x.dtype.scalar == tl.bfloat16
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if bits else x

    def rounding_cast(builder, x, wanted):
        if (x.dtype.scalar, wanted.scalar) == (tl.float32, tl.bfloat16):
            rounded = torch.from_numpy(np.array(x.data)).bfloat16().view(torch.uint16)
            return TensorHandle(rounded.numpy(), tl.bfloat16)
        return widened(x) if (x.dtype.scalar, wanted.scalar) == (tl.bfloat16, tl.float32) else cast(builder, x, wanted)

    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: dot(builder, widened(a), widened(b), *rest)
    InterpreterBuilder.cast_impl = rounding_cast


if INTERPRETED:
    _teach_the_interpreter_bfloat16()


def fused(card=CARD, **options):
    return FusedOps(card, **options)


def use(model, ops):
    for module in model.decoder.modules():
        module.ops = ops
    return model


def load(folder, exact=False, dtype=torch.float32):
    model = use(treadle.load_model(folder, device=DEVICE.type, dtype="float32", plain=True), fused(exact=exact))
    for weight in model.decoder.parameters():
        weight.data = weight.data.to(dtype)
    model.decoder.dtype = dtype
    return model
