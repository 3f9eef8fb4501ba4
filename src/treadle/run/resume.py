"""Decides where a run starts, and refuses to mix two runs in one folder."""

import logging
from contextlib import closing

from treadle.config.loading import flatten
from treadle.config.run import Config
from treadle.errors import TreadleError
from treadle.queue.orders import OrderBook
from treadle.queue.sqlite import SqliteQueue
from treadle.run.folder import RunFolder

log = logging.getLogger(__name__)

HARMLESS = (
    "queue.deadline",
    "queue.capacity",
    "queue.keep_steps",
    "queue.backend",
    "queue.address",
    "queue.run_id",
    "rollout.concurrency",
    "rollout.retries",
    "rollout.timeout",
    "rollout.episode_timeout",
    "warmup.data",
    "out",
    "steps",
    "rollout.max_flat_groups",
    "server",
    "device",
    "dtype",
    "data.train",
    "data.eval",
    "eval.",
    "checkpoint.",
    "tracking.",
    "engine.",
    "vllm.",
    "cluster.",
    "remote_code",
    "learner.token_budget",
    "learner.recompute",
)
STRUCTURAL = ("seed", "warmup.", "lora.", "data.shuffle", "rollout.group_size", "queue.source")


def starting_step(folder: RunFolder, config: Config, digest: str, from_step: int | None, accept_changes: bool) -> int:
    """The step whose checkpoint to start from, or 0. It changes nothing on disk."""
    if has_trained(folder):
        _check_same_run(folder, config, digest, accept_changes)
    if from_step == 0 or (from_step is None and not folder.checkpoint_steps()):
        return 0
    if not folder.queue_path.exists():
        raise TreadleError(f"{folder.queue_path} is missing, and with it the record of which prompts were trained.")
    return folder.choose_checkpoint(from_step)


def prepare_folder(folder: RunFolder, config: Config, digest: str, start: int) -> None:
    """Removes what came after `start`, and whatever was sampled under settings that no longer hold."""
    changed = folder.exists and changes(folder, config, digest)
    if changed and not has_trained(folder):
        folder.clear()
    if folder.exists:
        folder.forget_after(start)
    if changed:
        with closing(SqliteQueue(folder.queue_path)) as queue:
            OrderBook(queue).discard_after(start)
    folder.write_config(config, digest)
    folder.metrics.path.touch()


def has_trained(folder: RunFolder) -> bool:
    return folder.exists and (bool(folder.checkpoint_steps()) or any(line["step"] for line in folder.metrics.read()))


def changes(folder: RunFolder, config: Config, digest: str) -> dict[str, str]:
    """The keys that would make this another run than the folder's, each with a description."""
    before, now = (flatten(each.model_dump(mode="json")) for each in (folder.config(), config))
    changed = [key for key in now if before[key] != now[key] and not key.startswith(HARMLESS)]
    described = {key: f"{key} was {before[key]!r} and is now {now[key]!r}" for key in changed}
    if folder.record()["data_digest"] != digest:
        described["data"] = "the training rows differ"
    return described


def _check_same_run(folder: RunFolder, config: Config, digest: str, accept_changes: bool) -> None:
    changed = changes(folder, config, digest)
    if not changed:
        return
    summary = "; ".join(changed.values())
    structural = any(key.startswith(STRUCTURAL) for key in changed)
    if structural or not accept_changes:
        option = "" if structural else ", or pass --accept-changes to go on from its weights"
        raise TreadleError(f"{folder.path} holds another run: {summary}. Choose another folder with --out{option}.")
    log.warning("Resuming with changes: %s.", summary)
