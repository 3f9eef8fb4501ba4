"""What Treadle does on its own card for vLLM, with stand-ins for NCCL's library and for the server's process."""

import ctypes
from types import SimpleNamespace

import families
import pytest
import torch
from simulated_card import simulate

from treadle import TreadleError
from treadle.chat import Chat
from treadle.runtime.device import choose_device
from treadle.vllm import launch, nccl
from treadle.vllm.config import VllmConfig

BFLOAT16 = 9


def library(broadcast):
    def succeed(*_):
        return 0

    calls = dict.fromkeys(("ncclGetUniqueId", "ncclCommInitRank", "ncclAllReduce"), succeed)
    return SimpleNamespace(ncclBroadcast=broadcast, ncclGetErrorString=lambda status: b"remote error", **calls)


def test_nccl_sends_each_weight_from_the_learners_card(monkeypatch):
    sent, weight = [], torch.arange(6).bfloat16()

    def broadcast(source, destination, count, kind, root, group, stream):
        sent.append((ctypes.string_at(source, 2 * count.value), kind, torch.cuda.current_device()))
        return 0 if len(sent) == 1 else 6

    with simulate() as card, monkeypatch.context() as patch:
        patch.setattr(ctypes, "CDLL", lambda name: library(broadcast))
        choose_device("cuda:1")
        group = nccl.Communicator()
        group.join(2)
        with card.counting() as counts:
            group.send({"weight": weight})
        with pytest.raises(TreadleError, match="ncclBroadcast failed: remote error"):
            group.send({"weight": weight})
    assert sent[0] == (weight.view(torch.uint8).numpy().tobytes(), BFLOAT16, 1)
    assert counts.names["upload"] == counts.reads == 1


@pytest.mark.parametrize(("family", "dtype"), [("gemma 3", "float32"), ("smollm3", "float16")])
def test_vllm_on_a_t4_is_launched_in_the_learners_dtype(tmp_path, monkeypatch, family, dtype):
    class Started(Exception):
        pass

    def start(command, **options):
        raise Started(" ".join(map(str, command)))

    chat = Chat(families.make(tmp_path / "model", family))
    monkeypatch.setattr(VllmConfig, "interpreter", lambda _: "python")
    monkeypatch.setattr(launch.subprocess, "Popen", start)
    with simulate("T4"), pytest.raises(Started, match=f"--dtype[ =]{dtype} .*sleep-mode"):
        launch.Launched(chat, VllmConfig(launch=True), tmp_path, lora_rank=4, dtype="auto", deterministic=False)
