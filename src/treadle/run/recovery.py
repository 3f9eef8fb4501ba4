"""Finds the latest state of a run that its stored files can vouch for."""

import logging
from contextlib import closing
from statistics import median

from treadle.config.run import Config
from treadle.errors import NeedsFlags
from treadle.monitor.metrics import Metrics
from treadle.queue.progress import Progress, queue_fault, rebuild
from treadle.queue.sqlite import SqliteQueue
from treadle.queue.store import RunStore
from treadle.run.checksums import read_checksums
from treadle.run.folder import RunFolder

log = logging.getLogger(__name__)

FROM_SCRATCH = {"--from-step": 0}, "train again from the start"
SPIKE = 100
"""A gradient whose norm is this many times the usual one came from weights that were already ruined."""
CAUTIOUS_LR = 1e-4


def whole_checkpoint(folder: RunFolder, from_step: int | None) -> int:
    """The step to start from: `from_step`, or else the latest whose checkpoint is whole."""
    if from_step == 0:
        return 0
    saved = folder.checkpoint_steps()
    last = max((int(line["step"]) for line in folder.metrics.read()), default=0)
    if from_step is None and not saved:
        if folder.exists and last > folder.config().checkpoint.every:
            raise NeedsFlags(f"{folder.path} reached step {last}, but its checkpoints are missing.", *FROM_SCRATCH)
        return 0
    wanted = folder.choose_checkpoint(from_step)
    fault = folder.fault(wanted)
    if not fault:
        if from_step is None and last > wanted:
            log.info("Steps %d to %d have no checkpoint, so they are made again.", wanted + 1, last)
        return wanted
    earlier = next((step for step in reversed(saved) if step < wanted and not folder.fault(step)), None)
    if earlier is None:
        raise NeedsFlags(f"{fault}, and no earlier checkpoint is whole.", *FROM_SCRATCH)
    if from_step is not None:
        raise NeedsFlags(f"{fault}.", {"--from-step": earlier}, "start from the latest before it that is whole")
    log.warning("%s. Going back to step %d.", fault, earlier)
    return earlier


def check_queue(folder: RunFolder, config: Config, start: int, accept_changes: bool) -> None:
    """Refuses to go on if nothing says which prompts the checkpoint has been trained on."""
    fault, progress = _queue_state(folder, start)
    if fault and start and not accept_changes and (progress is None or config.queue.source == "outside"):
        raise NeedsFlags(
            f"{folder.queue_path} {fault}, so it is not known which prompts were trained. Restore it if you have a "
            "copy, or start over with --from-step 0.",
            {"--accept-changes": None},
            f"go on from the weights of step {start}, with prompts that they may have seen",
        )


def mend_folder(folder: RunFolder, config: Config, start: int) -> None:
    """Sets damaged files aside, and gives the checkpoint of `start` a queue that agrees with it."""
    if damaged := [step for step in folder.checkpoint_steps() if step > start and folder.fault(step)]:
        log.warning("The damaged checkpoint is now in %s.", folder.set_aside(map(folder.checkpoint, damaged)))
    logged = {line["step"] for line in folder.metrics.read() if "time/step" in line}
    if start and start not in logged:
        first = max((step for step in logged if step < start), default=0) + 1
        log.warning("%s has lost steps %d to %d. Training does not need them.", folder.metrics.path, first, start)
    fault, progress = _queue_state(folder, start)
    if not fault:
        return
    files = folder.queue_files()
    kept = f" It is now in {folder.set_aside(files)}." if files else ""
    if start:
        rebuild(folder.queue_path, progress or Progress(start))
    known = not start or (progress and config.queue.source != "outside")
    outcome = "with the prompts that were due" if known else "and may train on prompts for a second time"
    log.warning(
        "%s %s.%s The run goes on from step %d without its earlier rollouts, %s.",
        folder.queue_path,
        fault,
        kept,
        start,
        outcome,
    )


def discard_unsaved(folder: RunFolder) -> None:
    """Discards the rollouts that the latest checkpoint has not been trained on, so that a resume samples them again."""
    if folder.queue_path.exists():
        with closing(SqliteQueue(folder.queue_path)) as queue:
            RunStore(queue).discard_after(max(folder.checkpoint_steps(), default=0))


def way_back(folder: RunFolder, config: Config, cause: Exception) -> NeedsFlags:
    """The error for a run that diverged. It names a lower rate, and a checkpoint that went on to a healthy step."""
    steps = [line for line in folder.metrics.read() if "time/step" in line]
    in_float16 = folder.latest_dtype() == "float16"
    if in_float16 and not any(line.get("train/grad_norm") for line in steps):
        problem = "The model overflows float16: its results are not finite, and no update has been made yet."
        return NeedsFlags(problem, {"--dtype": "float32"}, "compute in float32")
    norms = [line["train/grad_norm"] for line in steps if line.get("train/grad_norm")]
    usual = median(norms or [0.0])
    while steps and not _healthy(steps[-1], usual):
        steps.pop()
    good = max((step for step in folder.checkpoint_steps() if steps and step < steps[-1]["step"]), default=0)
    lr = float(f"{min(config.optimizer.lr / 4, CAUTIOUS_LR):.2g}")
    other_cause = " Or the model has overflowed float16, which --dtype float32 would mend." if in_float16 else ""
    return NeedsFlags(
        f"Training has diverged. {cause}{other_cause}",
        {"--from-step": good, "--accept-changes": None, "--optimizer.lr": lr},
        f"go back to {'the last good checkpoint' if good else 'the start'} with a lower rate",
    )


def _healthy(line: Metrics, usual: float) -> bool:
    """Whether a step had an ordinary gradient. A norm of 0 says nothing: a collapsed model gives only flat groups."""
    norm = line.get("train/grad_norm")
    return norm is not None and 0 < norm <= SPIKE * usual and not line.get("train/skipped_updates")


def _queue_state(folder: RunFolder, step: int) -> tuple[str | None, Progress | None]:
    if recorded := read_checksums(folder.checkpoint(step), step):
        return queue_fault(
            folder.queue_path, step, recorded.progress, recorded.progress.ledger["trained"]
        ), recorded.progress
    counts = (line["ledger/trained"] for line in folder.metrics.read() if line["step"] == step and "time/step" in line)
    return queue_fault(folder.queue_path, step, None, next(map(int, counts), None)), None
