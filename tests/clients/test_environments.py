import asyncio
import contextlib
import os
import subprocess
from pathlib import Path

import runs
import tiny
from scripted import Scripted

import treadle
from treadle.inputs.loading import load_inputs

PEERS = Path(__file__).with_name("peers")
QUIET = os.environ | {"PYTHONPATH": str(PEERS), "GRADIO_ANALYTICS_ENABLED": "False"}


@contextlib.contextmanager
def serving(*command):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=QUIET) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def play(config, replies, row=0):
    with load_inputs(treadle.load_config(config)) as inputs:
        sampler = Scripted(inputs.chat, replies)
        (episode,) = asyncio.run(inputs.runner(sampler).play(inputs.tasks[row], "g", 0, 0))
        assert episode.error is None and episode.tokens.tolist() == sampler.exchanges[-1]
        return episode, inputs.chat.decode(episode.tokens.tolist())


def test_openenv(clients, run_config):
    with serving(clients / "openenv/bin/python", PEERS / "guessing_env.py") as url:
        config = run_config | {
            "reward": None,
            "environment": {"openenv": url},
            "data": {"train": [{"prompt": "Play.", "seed": 17}]},
        }
        episode, text = play(config, ["seven", "2.5", "3", "7"])
        assert (episode.reward, episode.counts) == (0.5, {"bad_actions": 2})
        assert "Play.\n\nGuess a digit." in text and "Higher." in text and text.count("Error:") == 2
        run = treadle.train(config, {"steps": 1, "rollout.max_turns": 2})  # 16 episodes take turns at 2 sessions.
        assert [record["error"] for record in runs.records(run.path)] == [None] * 16


def test_openenvs_tool_calls_get_their_arguments(clients, run_config, tmp_path):
    with serving(clients / "openenv/bin/python", PEERS / "echoing_env.py") as url:
        config = run_config | {
            "model": tiny.make_model(tmp_path / "model", max_position_embeddings=4096),
            "reward": None,
            "environment": {"openenv": url},
            "data": {"train": [{"prompt": "Play."}]},
        }
        config["rollout"] |= {"max_turns": 2, "max_tokens": 99}
        episode, text = play(config, ['{"tool_name": "shout", "arguments": {"message": "quiet"}}'] * 2)
        assert "QUIET" in text and episode.counts == {"bad_actions": 0}


def test_verifiers(clients, run_config, tmp_path, request):
    (tmp_path / "env.toml").write_text('taskset.id = "echo-tasks"')
    bridge = [clients / "verifiers/bin/python", request.config.rootpath / "examples/verifiers_bridge.py"]
    (tmp_path / "rows.jsonl").write_bytes(subprocess.check_output([*bridge, "rows", tmp_path / "env.toml"], env=QUIET))
    with serving(*bridge, "serve", tmp_path / "env.toml", "--port=0") as url:
        config = run_config | {
            "reward": None,
            "environment": {"verifiers": url},
            "data": {"train": tmp_path / "rows.jsonl"},
        }
        assert [play(config, ["abba"], row)[0].reward for row in range(2)] == [0.5, 0]
        run = treadle.train(config, {"steps": 1})
        assert [record["error"] for record in runs.records(run.path)] == [None] * 16
        assert run.metrics[0]["gap/mean_abs"] < 1e-4
