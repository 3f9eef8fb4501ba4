"""Builds `kernels.c` with the system's compiler, once for each kind of machine."""

import ctypes
import hashlib
import os
import shlex
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("kernels.c")
FLAGS = [
    "-O3",
    "-march=native",
    "-fopenmp",
    "-fno-trapping-math",
    "-fno-math-errno",
    "-ffp-contract=fast",
    "-fPIC",
    "-shared",
]


class BuildError(Exception):
    pass


def load_kernels() -> ctypes.CDLL:
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *FLAGS]
    try:
        # The predefined macros name the compiler and the processor, so machines that share a home folder stay apart.
        machine = _run([*compiler, "-dM", "-E", "-x", "c", os.devnull])
        digest = hashlib.sha256(machine + SOURCE.read_bytes() + str(compiler).encode()).hexdigest()[:16]
        library = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "treadle", f"kernels-{digest}.so")
        if not library.exists():
            library.parent.mkdir(parents=True, exist_ok=True)
            draft = library.with_suffix(f".{os.getpid()}")
            _run([*compiler, str(SOURCE), "-o", str(draft), "-lm"])
            draft.replace(library)
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise BuildError(str(error)) from error


def _run(command: list[str]) -> bytes:
    result = subprocess.run(command, capture_output=True)
    if result.returncode:
        raise BuildError(result.stderr.decode(errors="replace").strip().partition("\n")[0] or f"{command[0]} failed")
    return result.stdout
