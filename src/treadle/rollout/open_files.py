"""Room for the sockets and pipes of many episodes."""

OPEN_FILES = 10240


def allow_more_files() -> None:
    """Each episode may hold several, and the usual soft limit is 1,024, or even 256."""
    import resource  # Only Unix has it.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, OPEN_FILES) if hard > 0 else OPEN_FILES, hard))
