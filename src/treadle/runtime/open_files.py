"""Room for the sockets and pipes of many episodes or clients."""

from treadle.runtime.restoring import afterwards

OPEN_FILES = 10240


def allow_more_files(wanted: int = OPEN_FILES) -> int:
    """Raises the soft limit on open files, which is often 1,024 or 256. Returns how many of `wanted` are allowed."""
    import resource  # Only Unix has it.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        afterwards(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        soft = min(hard, wanted) if hard > 0 else wanted
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return wanted if soft < 0 else min(soft, wanted)
