"""Compiles every Triton kernel for sm_90 at real models' sizes. It needs no GPU, and launches nothing.

python tests/ops/compile_kernels.py [MODEL...]
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from treadle.ops import Sizes, trial

SHARED_BYTES = 227 * 1024
MODELS = {
    "qwen2.5-0.5b": Sizes(width=896, mlp_width=4864, heads=14, kv_heads=2, head_width=64, vocab=151665, experts=4),
    "qwen3-8b": Sizes(width=4096, mlp_width=12288, heads=32, kv_heads=8, head_width=128, vocab=151669),
    "qwen3-30b-a3b": Sizes(width=2048, mlp_width=768, heads=32, kv_heads=4, head_width=128, vocab=151669, experts=128),
}
compiled = {}


class H100:
    """Answers what Triton asks of a driver before it compiles."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def compile_only(kernel, grid):
    def call(*arguments, **options):
        binary = kernel.run(*arguments, grid=grid, warmup=True, **options)
        compiled[binary.hash] = binary

    return call


def exercise(sizes, tokens):
    from treadle.ops.gpu.fused import FusedOps

    trial.TOKENS = tokens
    for exact in (False, True):
        for _, call, shapes, trains in trial._cases(sizes, torch.device("cpu")):
            inputs = [torch.zeros(shape, dtype=torch.bfloat16, requires_grad=trains) for shape in shapes]
            with torch.set_grad_enabled(trains):
                out = call(FusedOps(exact=exact), *inputs)
            if trains:
                out.backward(torch.zeros_like(out))


def describe(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.run([tool, "-res-usage", file.name], capture_output=True, text=True, check=True).stdout
    registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return f"{binary.name:22} {registers:>3} registers {spilled:>5} B spilled {binary.metadata.shared:>6} B shared"


if __name__ == "__main__":
    triton.runtime.driver.set_active(H100())
    triton.JITFunction.__getitem__ = compile_only
    for name in sys.argv[1:] or MODELS:
        compiled.clear()
        began = time.perf_counter()
        exercise(MODELS[name], 21)
        print(f"{name}: {len(compiled)} kernels in {time.perf_counter() - began:.0f} s")
        print(*sorted(map(describe, compiled.values())), sep="\n")
        first = set(compiled)
        exercise(MODELS[name], 33)
        if again := [compiled[key].name for key in compiled.keys() - first]:
            sys.exit(f"Another length compiled {again} again.")
        if large := [binary.name for binary in compiled.values() if binary.metadata.shared > SHARED_BYTES]:
            sys.exit(f"{large} need more shared memory than there is.")
