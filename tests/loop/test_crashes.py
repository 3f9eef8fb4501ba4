"""Real processes, killed without warning."""

import multiprocessing
import random
import resource
import signal
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
import runs
import tiny

import treadle
from treadle.run.folder import RunFolder

pytestmark = pytest.mark.slow

KILLS, STEPS, PROMPTS, GROUP = 20, 150, 2, 4

# Forked from a server that has done the slow imports, a process starts in a fraction of a second.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(
    [
        "treadle.api",
        "treadle.loop.trainer",
        "torch._dynamo",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.llama.configuration_llama",
    ]
)


def launch(function, config):
    process = processes.Process(
        target=function, args=(config,), kwargs={"quiet": True} if function is treadle.train else {}
    )
    process.start()
    return process


@pytest.mark.parametrize(("source", "staleness"), [("dispatch", 0), ("dispatch", 2), ("local", 2)])
def test_each_prompt_is_trained_once_whenever_the_processes_die(run_config, source, staleness, tmp_path):
    rows = [{"prompt": f"question {index}"} for index in range(STEPS * PROMPTS)]
    changes = {"steps": STEPS, "data.train": tiny.write_lines(tmp_path / "many.jsonl", rows), "checkpoint.every": 3}
    changes |= {"rollout.prompts": PROMPTS, "rollout.max_staleness": staleness, "queue.source": source}
    config, moments = treadle.load_config(run_config, changes), random.Random(staleness)
    roles = [treadle.train, treadle.dispatch] if source == "dispatch" else [treadle.train]
    live = {role: launch(role, config) for role in roles}
    try:
        for _ in range(KILLS):
            # From the moment the run next moves, so that the kills fall on work and not on start-up alone.
            step = runs.last_step(config.out)
            if moments.random() < 0.8:
                runs.wait_until(lambda step=step: runs.last_step(config.out) not in (step, -1))
            time.sleep(moments.uniform(0, 0.1))
            for role in moments.sample(roles, moments.randint(1, len(roles))):
                assert live[role].is_alive()
                live[role].kill()
                live[role].join()
                live[role] = launch(role, config)
        for process in live.values():
            process.join(120)
        assert [process.exitcode for process in live.values()] == [0] * len(roles)
    finally:
        for process in live.values():
            process.kill()

    metrics, records = RunFolder(config.out).metrics.read(), runs.records(config.out)
    assert [line["step"] for line in metrics] == list(range(1, STEPS + 1))
    assert Counter(r["row"] for r in records if r["step"]) == dict.fromkeys(range(len(rows)), GROUP)
    assert Counter(r["step"] for r in records if r["step"]) == dict.fromkeys(range(1, STEPS + 1), PROMPTS * GROUP)
    assert max(line.get("gap/on_policy", 0) for line in metrics) < 1e-4
    # A group is named `group_index.attempt`, so the groups that trained tell how many were discarded before them.
    discarded = GROUP * sum(int(group.partition(".")[2] or 0) for group in {r["group"] for r in records if r["step"]})
    ledger = [metrics[-1][f"ledger/{key}"] for key in ("started", "trained", "dropped", "pending")]
    assert ledger == [len(rows) * GROUP + discarded, len(rows) * GROUP, discarded, 0]
    untrained = Counter(r["dropped"] for r in records if not r["step"])
    assert untrained["rolled_back"] > 0
    assert all(count <= metrics[-1][f"ledger/dropped/{reason}"] for reason, count in untrained.items())


@pytest.mark.parametrize(
    ("rank", "every", "limit", "file"), [(4, 3, 250_000, "queue.sqlite"), (512, 1, 3_000_000, "safetensors")]
)
def test_a_full_disk_gives_a_clear_error_and_a_run_that_resumes(run_config, rank, every, limit, file, tmp_path):
    """The queue's log grows from one checkpoint to the next."""
    run_config |= {"steps": 3, "lora": {"rank": rank}, "optimizer": {"lr": 1e-4}, "checkpoint": {"every": every}}
    config = runs.write_toml(tmp_path / "c.toml", run_config)
    process = runs.start("train", config, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 1 and "Traceback" not in output
    assert f"{file} could not be written" in output and "disk" in output
    runs.assert_same_run(treadle.train(config).path, treadle.train(config, {"out": str(tmp_path / "roomy")}).path)


def test_no_child_outlives_a_killed_trainer(run_config, tmp_path):
    run_config["reward"] = {"regex": {"pattern": "[a-z]"}}  # It grades in a child process.
    process = runs.start("train", runs.write_toml(tmp_path / "c.toml", run_config), "--steps", 9999)
    try:
        runs.wait_until(lambda: runs.last_step(run_config["out"]) >= 1, process)
        children = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.kill()
        process.wait()
    assert children
    runs.wait_until(lambda: not any(map(is_running, children)), seconds=10)
    assert runs.steps(treadle.train(run_config))[-1]["step"] >= 4


def test_an_interrupt_while_the_model_loads_leaves_a_folder_that_works(run_config, tmp_path):
    process = runs.start("train", runs.write_toml(tmp_path / "c.toml", run_config), "--model", tiny.REAL_MODEL)
    try:
        runs.wait_until(Path(run_config["out"], "lock").exists, process)
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        output = process.communicate(timeout=30)[0]
    finally:
        process.kill()
    assert process.returncode == 130 and "Traceback" not in output
    assert len(treadle.train(run_config).metrics) == 4


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
