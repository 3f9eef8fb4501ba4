"""`treadle rollouts`."""

from contextlib import closing

from treadle.monitor.terminal import print_lines


def rollouts(run: str, /, *, step: int | None = None) -> None:
    """Print a run's trajectories.

    Parameters
    ----------
    run
        A run folder. The run may still be training.
    step
        Print only what this step consumed.
    """
    from treadle.queue.records import read_records
    from treadle.queue.sqlite import SqliteQueue
    from treadle.run.folder import RunFolder

    folder = RunFolder(run)
    folder.record()  # It raises unless the folder holds a run.
    if folder.queue_path.exists():
        with closing(SqliteQueue(folder.queue_path)) as queue:
            print_lines(record.to_json() for record in read_records(queue, step))
