"""Keeps glibc from returning freed activations to the system, only to fault them in again a moment later."""

import ctypes
import platform

from treadle.runtime.restoring import afterwards

_MXFAST = 1
_TRIM_THRESHOLD = -1
_TOP_PAD = -2
_MMAP_THRESHOLD = -3

_kept = False


def keep_freed_memory() -> None:
    """Has glibc keep freed memory, which saves about a tenth of a training pass.

    It holds for the whole process, and does not raise the peak.
    """
    global _kept
    if platform.libc_ver()[0] != "glibc":
        return
    library = ctypes.CDLL(None)
    afterwards(library.malloc_trim, 0)
    if not _kept:
        _kept = True
        afterwards(_stop_keeping)
        library.mallopt(_MXFAST, 0)  # Aligned blocks leave slivers, which must merge back for the blocks to be reused.
        library.mallopt(_MMAP_THRESHOLD, 32 << 20)
        library.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        library.mallopt(_TOP_PAD, 64 << 20)  # A thread's heaps are this large, and a smaller pad lets each be unmapped.


def _stop_keeping() -> None:
    """Restores glibc's defaults. Its two thresholds are those that it reaches itself, once large blocks are freed."""
    global _kept
    _kept = False
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MXFAST, 128)
    mallopt(_TRIM_THRESHOLD, 64 << 20)
    mallopt(_TOP_PAD, 128 << 10)
