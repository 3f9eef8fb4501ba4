"""Decides where a run starts, and refuses to mix two runs in one folder."""

import logging
from contextlib import closing
from dataclasses import replace

from treadle.config.keys import general, keys_with
from treadle.config.loading import flatten
from treadle.config.run import Config
from treadle.data.columns import FIRST_RELEASE
from treadle.data.tasks import read_tasks, with_added_text
from treadle.errors import TreadleError
from treadle.queue.sqlite import SqliteQueue
from treadle.queue.store import RunStore
from treadle.run.fingerprints import reward_fingerprints
from treadle.run.folder import RunFolder
from treadle.run.inputs import Inputs, digest_of
from treadle.types.settings import Role

log = logging.getLogger(__name__)

MAY_CHANGE, FIXED = (set(keys_with(Config, role)) for role in (Role.MAY_CHANGE, Role.FIXED))


def with_known_digest(folder: RunFolder, config: Config, inputs: Inputs) -> Inputs:
    """The inputs, with the folder's own digest if the first release made that from the same file."""
    if config.mix or not has_trained(folder) or (stored := folder.record()["data_digest"]) == inputs.digest:
        return inputs
    data, supervised = config.data, config.algorithm.supervised
    try:
        read = read_tasks(data.train, data.prompt_column, data.answer_column, supervised, FIRST_RELEASE)
    except TreadleError:  # That release could not have read it.
        return inputs
    kept = {task.row: task for task in inputs.tasks}
    before = [task for task in with_added_text(read, data.system_prompt, data.prompt_suffix) if task.row in kept]
    if digest_of(replace(t, tools=kept[t.row].tools) if config.environment.tools else t for t in before) != stored:
        return inputs
    log.warning(
        "%s began when fewer of its data's columns were read. It goes on with the rows as they are read now.",
        folder.path,
    )
    return replace(inputs, digest=stored)


def starting_step(folder: RunFolder, config: Config, digest: str, from_step: int | None, accept_changes: bool) -> int:
    """The step whose checkpoint to start from, or 0. It changes nothing on disk."""
    if has_trained(folder):
        _check_same_run(folder, config, digest, accept_changes)
        _warn_of_quiet_changes(folder, config)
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
            RunStore(queue).discard_after(start)
    folder.write_config(config, digest)
    folder.metrics.path.touch()


def has_trained(folder: RunFolder) -> bool:
    return folder.exists and (bool(folder.checkpoint_steps()) or any(line["step"] for line in folder.metrics.read()))


def changes(folder: RunFolder, config: Config, digest: str) -> dict[str, str]:
    """The keys that would make this another run than the folder's, each with a description."""
    before, now = (flatten(each.model_dump(mode="json")) for each in (folder.config(), config))
    changed = [key for key in before | now if before.get(key) != now.get(key) and general(key) not in MAY_CHANGE]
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
    structural = not FIXED.isdisjoint(changed)
    if structural or not accept_changes:
        option = "" if structural else ", or pass --accept-changes to go on from its weights"
        raise TreadleError(f"{folder.path} holds another run: {summary}. Choose another folder with --out{option}.")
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
