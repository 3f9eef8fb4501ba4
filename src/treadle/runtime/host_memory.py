"""The machine's memory, or the container's share of it."""

from pathlib import Path

import psutil


def total_host_memory() -> int:
    limit = Path("/sys/fs/cgroup/memory.max")  # In a container, psutil reports the host's memory.
    if limit.is_file():
        text = limit.read_text().strip()
        if text.isdigit():
            return min(psutil.virtual_memory().total, int(text))
    return psutil.virtual_memory().total


def free_host_memory() -> int:
    return max(0, min(psutil.virtual_memory().available, total_host_memory() - psutil.Process().memory_info().rss))
