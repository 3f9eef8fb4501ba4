"""`treadle export`."""

from treadle.commands import Checkpoint
from treadle.monitor.terminal import say


def export(run: str, /, *, to: str, merge: bool = False, step: Checkpoint = None) -> None:
    """Write a run's result as a PEFT adapter, or as a model that transformers and vLLM load.

    Parameters
    ----------
    run
        A run folder.
    to
        A new folder.
    merge
        Add the adapter to the model's weights, and write the whole model.
    step
        The checkpoint to export, or `best`. The default is the latest.
    """
    from treadle.run.exporting import export

    say(f"Wrote {export(run, to, merge=merge, step=step)}.")
