"""Stores a small run, a queue and a server's state with a released Treadle, and notes what that release made of them.

    PYTHONPATH=RELEASE/src:RELEASE/tests python tests/promises/write_stored.py tests/promises/stored/NAME.tar.gz

Do this with the release before any stored format gets a new version. An archive never changes afterwards.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import runs
import tinker_clients as clients
import tiny

import treadle
from treadle.server.keys import Keys

ROOT = "@ROOT@"
"""Stands for the archive's own folder in its text files, which hold absolute paths."""


def store_run(root, model, name, **settings):
    config = {
        "model": model,
        "device": "cpu",
        "out": str(root / name),
        "steps": 2,
        "reward": f"{root}/reward.py:letters",
        "data": {"train": str(root / "rows.jsonl"), "eval": {"test": f"{root}/rows.jsonl@[0:2]"}},
        "rollout": {"prompts": 2, "group_size": 4, "max_tokens": 8},
        **settings,
    }
    file = runs.write_toml(root / f"{name}.toml", config)
    treadle.train(file)
    shutil.copytree(root / name, root / "kept")
    treadle.export(root / name, root / "exported", merge=True)
    noted = {
        "rollouts": runs.records(root / name),
        "logprobs": tiny.oracle_logprobs(tiny.oracle(root / "exported"), clients.PROBE).tolist(),
        "metrics": treadle.train(file, {"steps": 4}).metrics,
        "consumed": runs.consumed(root / name),
    }
    for spent in (name, "exported"):
        shutil.rmtree(root / spent)
    (root / "kept").rename(root / name)
    return noted


def store_queue(root):
    with closing(treadle.SqliteQueue(root / "queue.sqlite")) as queue:
        for group, arrived in (("taken", 2), ("ready", 2), ("open", 1)):
            queue.open_group(group, 2)
            queue.put([tiny.trajectory(group, episode, reward=episode / 2) for episode in range(arrived)])
        queue.take(1, step=1)
        return {"ledger": queue.ledger()}


def store_server(root, model):
    key = Keys(root / "state").issue("team")
    with clients.serving(model, root / "state", require_keys=True) as served, clients.User(served, key) as user:
        trainer = user.trainer(rank=2)
        clients.train(trainer, 0)
        return {
            "key": key,
            "state": trainer.save_state("one").result().path,
            "sampler": trainer.save_weights_for_sampler("one").result().path,
            "logprobs": clients.trainer_logprobs(trainer),
            "next_steps": clients.train(trainer, 1, 2),
        }


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        model = tiny.make_model(root / "model", hidden_size=16, intermediate_size=16, num_hidden_layers=1)
        tiny.write_lines(root / "rows.jsonl", [{"prompt": f"question {n}", "answer": str(n)} for n in range(8)])
        (root / "reward.py").write_text("def letters(completion, answer):\n    return len(set(completion)) / 8\n")
        noted = {
            "lora": store_run(root, model, "lora", lora={"rank": 2}, optimizer={"lr": 1e-2}),
            "all-weights": store_run(root, model, "all-weights", lora={"rank": 0}, algorithm={"preset": "ppo"}),
            "queue": store_queue(root),
            "server": store_server(root, model),
        }
        (root / "noted.json").write_text(json.dumps(noted))
        for file in (*root.rglob("*.json"), *root.glob("*.toml")):
            if file.name != "adapter_config.json":  # A server keeps its checksum.
                file.write_text(file.read_text().replace(scratch, ROOT))
        shutil.rmtree(root / "__pycache__", ignore_errors=True)
        with tarfile.open(sys.argv[1], "w:gz") as archive:
            archive.add(root, ".", filter=anonymous)
