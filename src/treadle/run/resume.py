"""Decides where a run starts, and refuses to mix two runs in one folder."""

import logging
from contextlib import closing

from treadle.config.keys import general, keys_with
from treadle.config.loading import flatten
from treadle.config.run import Config
from treadle.errors import NeedsFlags, TreadleError
from treadle.queue.sqlite import SqliteQueue
from treadle.queue.store import RunStore
from treadle.run.fingerprints import reward_fingerprints
from treadle.run.folder import RunFolder
from treadle.run.recovery import check_queue, mend_folder, whole_checkpoint
from treadle.types.settings import Role

log = logging.getLogger(__name__)

MAY_CHANGE, FIXED = (set(keys_with(Config, role)) for role in (Role.MAY_CHANGE, Role.FIXED))


def starting_step(folder: RunFolder, config: Config, digest: str, from_step: int | None, accept_changes: bool) -> int:
    """The step whose checkpoint to start from, or 0. It changes nothing on disk."""
    if folder.lost_config and folder.checkpoint_steps() and not accept_changes:
        raise NeedsFlags(
            f"The config.json of {folder.path} is missing or damaged, so nothing says that this is the same run.",
            {"--accept-changes": None},
            "go on, if the data, the seed and the other settings are as they were",
        )
    if has_trained(folder):
        _check_same_run(folder, config, digest, accept_changes)
        _warn_of_quiet_changes(folder, config)
    start = whole_checkpoint(folder, from_step)
    check_queue(folder, config, start, accept_changes)
    return start


def prepare_folder(folder: RunFolder, config: Config, digest: str, start: int) -> None:
    """Removes what came after `start`, and whatever was sampled under settings that no longer hold."""
    known = folder.exists or folder.lost_config
    changed = folder.lost_config or (folder.exists and changes(folder, config, digest))
    mend_folder(folder, config, start)
    if changed and not (has_trained(folder) or start):
        folder.clear()
    if known:
        folder.forget_after(start)
    if changed:
        with closing(SqliteQueue(folder.queue_path)) as queue:
            RunStore(queue).discard_after(start)
    folder.write_config(config, digest)
    folder.metrics.path.touch()


def has_trained(folder: RunFolder) -> bool:
    return folder.exists and (bool(folder.checkpoint_steps()) or any(line["step"] for line in folder.metrics.read()))


def changes(folder: RunFolder, config: Config, digest: str) -> dict[str, str]:
    """The keys that would make this another run than the folder's, each with a description."""
    stored = folder.config(), folder.config(copies=True), config
    before, copied, now = (flatten(each.model_dump(mode="json")) for each in stored)
    differing = [key for key in before | now if now.get(key) not in (before.get(key), copied.get(key))]
    changed = [key for key in differing if general(key) not in MAY_CHANGE]
    described = {key: f"{key} was {before.get(key)!r} and is now {now.get(key)!r}" for key in changed}
    if (names := [*folder.config().mix]) != [*config.mix]:
        described = {key: text for key, text in described.items() if not key.startswith("mix.")}
        described["mix"] = f"the mix's sources were {names} and are now {[*config.mix]}"
    if folder.record()["data_digest"] != digest:
        described["data"] = "the training rows differ"
    return described


def _check_same_run(folder: RunFolder, config: Config, digest: str, accept_changes: bool) -> None:
    changed = changes(folder, config, digest)
    if not changed:
        return
    summary = "; ".join(changed.values())
    refusal = f"{folder.path} holds another run: {summary}. Choose another folder with --out."
    if not FIXED.isdisjoint(changed):
        raise TreadleError(refusal)
    if not accept_changes:
        raise NeedsFlags(refusal, {"--accept-changes": None}, "go on from its weights instead")
    log.warning("Resuming with changes: %s.", summary)


def _warn_of_quiet_changes(folder: RunFolder, config: Config) -> None:
    """Those that are allowed, but change what the run learns."""
    before, stored = folder.config(), folder.record().get("rewards", {})
    for name, fingerprint in reward_fingerprints(config).items():
        if stored.get(name, fingerprint) != fingerprint:
            log.warning("The code of the reward %r has changed since %s last started.", name, folder.path)
    step = min(max(folder.checkpoint_steps(), default=0) + 1, config.steps)
    rates = [config.optimizer.at(min(step, steps), steps).lr for steps in (before.steps, config.steps)]
    if before.steps != config.steps and config.optimizer.schedule != "constant":
        log.warning(
            "steps was %d and is now %d, which stretches the %s schedule: the rate goes from %.3g to %.3g.",
            *(before.steps, config.steps, config.optimizer.schedule, *rates),
        )
