"""Commands that train."""

from treadle.cli.overrides import Overrides, parse_overrides
from treadle.errors import TreadleError


def train(
    config: str,
    /,
    *overrides: Overrides,
    from_step: int | None = None,
    accept_changes: bool = False,
    quiet: bool = False,
    dry_run: bool = False,
    gpu: str | None = None,
    profile: bool = False,
) -> None:
    """Train a model. The same command again resumes.

    Parameters
    ----------
    config
        A TOML file, or the name of a recipe such as `extract` or `gsm8k`.
    overrides
        Any config key as a flag, such as `--steps 5 --rollout.group-size 4 --out DIR`. `treadle settings` lists them.
    from_step
        Go back to this checkpoint, and discard the steps after it.
    accept_changes
        Resume even though settings that affect training have changed.
    quiet
        Show only warnings.
    dry_run
        Check the config, the data and the reward, show a prompt and plan memory. Load no weights and write nothing.
    gpu
        With `--dry-run`, plan for this card: T4, L4, A100-40, A100-80, H100, H200, RTX4090, or a size such as 24GiB.
    profile
        Write a Chrome trace of one step to the run folder, and say where its time went.
    """
    from treadle.loop.launch import train

    settings = parse_overrides(overrides)
    if gpu is not None and not dry_run:
        raise TreadleError("--gpu names a card to plan for, so it needs --dry-run. A real run's is chosen by --device.")
    if not dry_run:
        train(config, settings, from_step=from_step, accept_changes=accept_changes, quiet=quiet, profile=profile)
    elif profile or quiet:
        raise TreadleError(f"--{'profile' if profile else 'quiet'} is for a real run. Leave it or --dry-run out.")
    else:
        from treadle.cards import find_card
        from treadle.loop.config_files import load_config
        from treadle.loop.dry_run import check_run
        from treadle.terminal import plain

        card = None if gpu is None else find_card(gpu)
        for paragraph in check_run(load_config(config, settings), from_step, accept_changes, card):
            print(plain(paragraph).plain, flush=True)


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
    from treadle.loop.config_files import load_config
    from treadle.loop.dispatch import dispatch

    index, _, count = shard.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise TreadleError(f"--shard is {shard!r}. Write it as I/N with I below N, such as 0/2.")
    dispatch(load_config(config, parse_overrides(overrides)), shard=(int(index), int(count)), groups=groups)


def settings() -> None:
    """List every config key with its default and meaning, as a Markdown table."""
    import json

    from treadle.loop.config_files import config_keys

    print("| Key | Default | Meaning |\n|---|---|---|")
    for key, field in config_keys():
        default = field.get_default(call_default_factory=True)
        shown = "required" if field.is_required() else "" if default is None else f"`{json.dumps(default)}`"
        print(f"| `{key}` | {shown} | {' '.join((field.description or '').split())} |")
