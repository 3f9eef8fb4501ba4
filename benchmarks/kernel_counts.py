"""Compiles the GPU's main kernels for a card that is not here, and counts their loops' instructions. Nothing is timed.

python benchmarks/kernel_counts.py [--arch sm_90] [int4 int8 mxfp4 attention lora]

To count another version, put its `src` first on PYTHONPATH.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import triton

from treadle.ops import LowRank, Matrix, Span, Tree
from treadle.ops.codes import Codes
from treadle.ops.gpu.fused import FusedOps
from treadle.runtime.cards import SHARED_MEMORY, Card

sys.path.append(str(Path(__file__).parents[1] / "tests" / "ops"))
from compile_kernels import Driver, describe

WIDTH = 4096


def zeros(*shape, **options):
    return torch.zeros(shape, **{"dtype": torch.bfloat16} | options)


def quantized(bits, group, looked_up, ops):
    """A square layer. Its codes are never read."""
    codes = Codes(
        codes=zeros(WIDTH, WIDTH * bits // 8, dtype=torch.uint8),
        scales=zeros(WIDTH, WIDTH // group),
        zeros=None if looked_up else zeros(WIDTH, WIDTH // group, dtype=torch.uint8),
        table=torch.arange(2.0**bits),
        counts=not looked_up,
    )
    for rows in (16, 64, 256):
        yield f"{rows} rows", partial(ops.coded_product, zeros(rows, WIDTH), codes, None)
    ends = torch.tensor([128, 256], dtype=torch.int32)
    yield "experts' gradient", partial(ops.coded_input_gradient, zeros(256, WIDTH // 2), codes, ends)


def attention(ops):
    """Qwen3-8B's heads."""
    q, k, cpu = zeros(256, 32, 128, requires_grad=True), zeros(256, 8, 128), torch.device("cpu")
    attend = ops.tree_attention(Tree(np.arange(256), np.full(256, 256)), None, 0.1, cpu)
    yield "training", lambda: attend(q, k, k).sum().backward()
    yield "decoding", lambda: ops.paged_attention([Span(0, 1, np.arange(256))], None, 0.1, cpu)(q[:1].detach(), k, k)


def lora(ops):
    """Qwen2.5-0.5B's queries, keys and values."""
    columns, x, matrix = (slice(0, 896), slice(896, 1024), slice(1024, 1152)), zeros(64, 896), Matrix(zeros(1152, 896))
    b = tuple(torch.zeros(each.stop - each.start, 16) for each in columns)
    trained = LowRank(torch.zeros(48, 896, requires_grad=True), b, columns, 1.0)
    sampled = ops.for_sampling(replace(trained, a=trained.a.detach().bfloat16(), b=tuple(x.bfloat16() for x in b)))
    yield "training", lambda: ops.linear(x.requires_grad_(), matrix, None, [(slice(None), trained)]).sum().backward()
    yield "decoding", torch.no_grad()(lambda: ops.linear(x, matrix, None, [(slice(None), sampled)]))


WORKLOADS = {
    "int4": partial(quantized, 4, 64, False),
    "int8": partial(quantized, 8, 64, False),
    "mxfp4": partial(quantized, 4, 32, True),
    "attention": attention,
    "lora": lora,
}


def instructions(binary):
    """The machine's instructions, by address."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", listing)}


def main_loop(code):
    """One turn of the longest loop that multiplies. It takes each branch that skips no product, as a mask's does."""

    def between(start, stop):
        return [text for at, text in code.items() if start <= at <= stop]

    def multiplies(start, stop):
        return any("MMA" in text for text in between(start, stop))

    jumps = {at: int(text.rpartition("0x")[2], 16) for at, text in code.items() if re.search(r"\bBRA\b", text)}
    loops = [(to, at) for at, to in jumps.items() if to < at and multiplies(to, at)]
    at, last = max(loops, key=lambda loop: loop[1] - loop[0], default=(0, -1))
    turn = []
    while at <= last:
        turn.append(code[at])
        to = jumps.get(at, at)
        at = to if at < to <= last and not multiplies(at, to - 1) else at + 16
    return turn


def report(binary, grid, constants):
    turn, warps = main_loop(instructions(binary)), binary.metadata.num_warps
    copies, loads = (sum(bool(re.search(rf"\b{name}\b", text)) for text in turn) for name in ("LDGSTS", "LDG"))
    tile = "x".join(str(constants[name]) for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K") if name in constants)
    print(f"  {describe(binary)}")
    if turn:
        print(f"      grid {grid}, tile {tile}, {warps} warps: ", end="")
        print(f"{len(turn)} instructions a turn, {copies} cp.async, {loads} plain loads", flush=True)


def compile_and_report(kernel, grid):
    def call(*arguments, **options):
        binary = kernel.run(*arguments, grid=grid, warmup=True, **options)
        report(binary, grid, dict(zip(kernel.arg_names, arguments, strict=False)) | options)

    return call


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    with_tensor_cores = [arch for arch in SHARED_MEMORY if "sm_" in arch and not Card.of(arch).before_ampere]
    parser.add_argument("--arch", default="sm_90", choices=with_tensor_cores)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"There is no workload called {min(unknown)}.")
    Driver.arch = options.arch
    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.__getitem__ = compile_and_report
    card = Card.of(options.arch, multiprocessors=132)
    print(f"Triton {triton.__version__} for {card.arch}, where a block may have {card.shared_memory} B shared")
    for name in options.workloads or WORKLOADS:
        for label, launch in WORKLOADS[name](FusedOps(card)):
            print(f"{name}, {label}")
            launch()


if __name__ == "__main__":
    main()
