"""The C kernels on Arm, under QEMU, against this processor's build, which other tests hold to torch."""

import functools
import os
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from treadle.ops.cpu.compiler import FLAGS, SOURCES

CALLS = Path(__file__).with_name("arm") / "calls.c"
GCC, CLANG = ["aarch64-linux-gnu-gcc", "-static"], ["clang", "--target=aarch64-linux-gnu", "-static"]
WITH_BFLOAT16 = "-march=armv8.6-a"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        platform.machine() != "x86_64"
        or not (os.environ.get("CI") or all(map(shutil.which, (GCC[0], CLANG[0], "qemu-aarch64")))),
        reason="It needs gcc-aarch64-linux-gnu, libc6-dev-arm64-cross, clang and qemu-user.",
    ),
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Builds calls.c, with a pool of threads in place of OpenMP, and runs it."""

    @functools.cache
    def run(*compiler, emulator=()):
        program = tmp_path_factory.mktemp("kernels") / "calls"
        flags = [flag for flag in FLAGS if flag != "-shared"]
        sources = f"-I{SOURCES[0].parent}", CALLS
        subprocess.run([*compiler, *flags, "-fopenmp-simd", "-pthread", *sources, "-o", program, "-lm"], check=True)
        numbers, arrays = np.frombuffer(subprocess.check_output([*emulator, program]), np.float32), []
        while len(numbers):
            array, numbers = np.split(numbers[1:], [int(numbers[0])])
            arrays.append(array)
        return program, arrays

    return run


@pytest.mark.parametrize(
    ("compiler", "dtype", "instruction"),
    [
        (GCC, "float32", "fmla"),
        (CLANG, "float32", "fmla"),
        ([*GCC, WITH_BFLOAT16], "bfloat16", "bfdot"),
        ([*CLANG, WITH_BFLOAT16], "bfloat16", "bfdot"),
        (CLANG, "bfloat16", "fmla"),
    ],
    ids=["gcc float32", "clang float32", "gcc bfdot", "clang bfdot", "clang bfloat16 without bfdot"],
)
def test_arm_gives_this_processors_results(results, compiler, dtype, instruction):
    define = ["-DBFLOAT16"] * (dtype == "bfloat16")
    _, wanted = results("cc", "-march=native", *define)
    program, got = results(*compiler, *define, emulator=("qemu-aarch64", "-cpu", "max"))
    assert len(got) == len(wanted) > 100
    for own, expected in zip(got, wanted, strict=True):
        scale = np.abs(expected).max()
        is_narrow = dtype == "bfloat16" or not (expected.view(np.uint32) & 0xFFFF).any()
        assert scale > 0
        np.testing.assert_allclose(own, expected, rtol=0, atol=scale * (0.01 if is_narrow else 1e-5), equal_nan=False)
    listing = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", program], text=True)
    assert listing.count(f"\t{instruction}\tv") >= 60  # One for each sum in a tile of each height.
