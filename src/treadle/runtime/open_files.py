"""Room for the sockets and pipes of many episodes or clients."""

from treadle.runtime.restoring import afterwards

OPEN_FILES = 10240


def allow_more_files(wanted: int = OPEN_FILES) -> int:
    """The usual soft limit is 1,024, or even 256. Returns how many of `wanted` are allowed."""
    import resource  # Only Unix has it.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        afterwards(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft := min(hard, wanted) if hard > 0 else wanted, hard))
    return wanted if soft < 0 else min(soft, wanted)
