"""`treadle dispatch`."""

from treadle.config.flags import Overrides, parse_overrides
from treadle.errors import TreadleError


def dispatch(config: str, /, *overrides: Overrides, shard: str = "0/1", groups: int | None = None) -> None:
    """Produce trajectories for a trainer in another process.

    With `queue.source = "dispatch"` it fills the trainer's orders until the run ends. With `"outside"` it samples
    each prompt of its own data once. Either way it follows the weights that the trainer publishes.

    Parameters
    ----------
    config
        The trainer's config.
    overrides
        Any config key as a flag.
    shard
        `I/N`: this is producer I, counted from 0, of N that share the work.
    groups
        With `outside`, how many groups to produce instead.
    """
    from treadle.config.loading import load_config
    from treadle.producers.dispatching import dispatch

    index, _, count = shard.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise TreadleError(f"--shard is {shard!r}. Write it as I/N with I below N, such as 0/2.")
    dispatch(load_config(config, parse_overrides(overrides)), shard=(int(index), int(count)), groups=groups)
