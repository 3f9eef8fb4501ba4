"""The `[sandbox]` section."""

from typing import Annotated

from pydantic import PositiveFloat, PositiveInt

from treadle.types.settings import PathTo, Settings


class SandboxConfig(Settings):
    use: Annotated[str, PathTo.CODE] = "bubblewrap"
    """Where the model's code runs: "bubblewrap", your own "file.py:Class", or "unsafe" for no isolation at all."""
    seconds: PositiveFloat = 10.0
    """How long one command may run."""
    memory_mb: PositiveInt = 512
    """Memory for all the processes of a command together."""
    processes: PositiveInt = 32
    """How many processes and threads a command may have at once."""
    output_kb: PositiveInt = 64
    """A command that prints more is stopped."""
    disk_mb: PositiveInt = 64
    """Room for all the files of one sandbox."""
    concurrency: PositiveInt | None = None
    """How many commands run at once, over all sandboxes. By default, two for each core."""
