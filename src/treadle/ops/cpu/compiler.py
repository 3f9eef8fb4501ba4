"""Builds the C kernels with the system's compiler, once for each kind of machine."""

import ctypes
import hashlib
import os
import shlex
import subprocess
from dataclasses import dataclass
from itertools import product
from pathlib import Path

SOURCES = sorted(Path(__file__).with_name("csrc").glob("*.c"))
HEADERS = sorted(Path(__file__).with_name("csrc").glob("*.h"))
FLAGS = ["-O3", "-fno-trapping-math", "-fno-math-errno", "-ffp-contract=fast", "-fPIC", "-shared"]
FLAGS += ["-fno-schedule-insns"]  # On Arm, gcc would move loads so early that a tile's sums leave the registers.
# The first of each that the compiler takes is used. Apple's clang has no OpenMP, so there threads.c keeps a pool.
THREADS = [["-fopenmp"], ["-fopenmp-simd", "-pthread"]]
PROCESSOR = ["-march=native", "-mcpu=native"]


class BuildError(Exception):
    """The C kernels could not be compiled or loaded."""


@dataclass(frozen=True)
class Build:
    library: ctypes.CDLL
    openmp: bool
    bfloat16: bool


def build_kernels(*, bfloat16: bool = False) -> Build:
    """Compiles the kernels, unless they are cached, and loads them."""
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *FLAGS]
    if bfloat16:
        compiler.append("-DBFLOAT16")
    failures = []
    for threads, processor in product(THREADS, PROCESSOR):
        try:
            return Build(_load([*compiler, *threads, processor]), threads == THREADS[0], bfloat16)
        except BuildError as error:
            failures.append(error)
    raise failures[0]


def _load(compiler: list[str]) -> ctypes.CDLL:
    try:
        # The predefined macros name the compiler and the processor, so machines that share a home folder stay apart.
        machine = _run([*compiler, "-dM", "-E", "-x", "c", os.devnull])
        code = b"".join(path.read_bytes() for path in (*HEADERS, *SOURCES))
        digest = hashlib.sha256(machine + code + str(compiler).encode()).hexdigest()[:16]
        library = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "treadle", f"kernels-{digest}.so")
        if not library.exists():
            library.parent.mkdir(parents=True, exist_ok=True)
            draft = library.with_suffix(f".{os.getpid()}")
            _run([*compiler, *map(str, SOURCES), "-o", str(draft), "-lm"])
            draft.replace(library)
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise BuildError(str(error)) from error


def _run(command: list[str]) -> bytes:
    result = subprocess.run(command, capture_output=True)
    if result.returncode:
        raise BuildError(result.stderr.decode(errors="replace").strip().partition("\n")[0] or f"{command[0]} failed")
    return result.stdout
