"""`treadle train`."""

from treadle.config.flags import Overrides, parse_overrides
from treadle.errors import TreadleError
from treadle.monitor.terminal import plain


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
        A TOML file, or the name of a recipe such as `demo` or `gsm8k`.
    overrides
        Any config key as a flag, such as `--steps 5 --rollout.group-size 4 --out DIR`. `treadle settings` lists them.
    from_step
        Go back to this checkpoint, and discard the steps after it.
    accept_changes
        Resume even though settings, rows, code or weights that the run depends on have changed.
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
        from treadle.checks.dry_run import check_run
        from treadle.config.loading import load_config
        from treadle.runtime.cards import find_card

        card = None if gpu is None else find_card(gpu)
        for paragraph in check_run(load_config(config, settings), from_step, accept_changes, card):
            print(plain(paragraph).plain, flush=True)
