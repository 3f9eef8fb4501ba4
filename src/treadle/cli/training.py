"""Commands that train."""

from treadle.cli.overrides import Overrides, parse_overrides


def train(
    config: str,
    /,
    *overrides: Overrides,
    from_step: int | None = None,
    accept_changes: bool = False,
    quiet: bool = False,
) -> None:
    """Train a model. The same command again resumes.

    Parameters
    ----------
    config
        A TOML file, or the name of a recipe such as `extract` or `gsm8k`.
    overrides
        Any config key as a flag, such as `--steps 5 --rollout.group-size 4 --out DIR`. `treadle keys` lists them.
    from_step
        Go back to this checkpoint, and discard the steps after it.
    accept_changes
        Resume even though settings that affect training have changed.
    quiet
        Show only warnings.
    """
    from treadle.loop.launch import train

    train(config, parse_overrides(overrides), from_step=from_step, accept_changes=accept_changes, quiet=quiet)


def keys() -> None:
    """List every config key with its default and meaning, as a Markdown table."""
    import json

    from treadle.loop.config_files import config_keys

    print("| Key | Default | Meaning |\n|---|---|---|")
    for key, field in config_keys():
        default = field.get_default(call_default_factory=True)
        shown = "required" if field.is_required() else "" if default is None else f"`{json.dumps(default)}`"
        print(f"| `{key}` | {shown} | {' '.join((field.description or '').split())} |")
