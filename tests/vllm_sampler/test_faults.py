"""Servers that die, restart, refuse and lose calls."""

import asyncio
import base64
import io
import queue
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest
import runs
import tiny
import torch
from vllm_sampler import peers
from vllm_sampler.peers import DROP, GENERATE, Mock
from vllm_sampler.session import draw

import treadle
from treadle import LoraConfig, SamplingParams, TreadleError
from treadle.chat import Chat
from treadle.errors import Diverged
from treadle.vllm import nccl, replica, snapshots
from treadle.vllm.config import VllmConfig
from treadle.vllm.sampler import VllmSampler


@pytest.fixture
def attach(tiny_model, monkeypatch):
    monkeypatch.setattr(replica, "WATCH_SECONDS", 0.05)

    def make(*mocks, chat=tiny_model.chat, options=None, **settings):
        urls = [stack.enter_context(peers.serving(mock)) for mock in mocks]
        config = VllmConfig(urls=urls, check_weights=False, **settings)
        sampler = stack.enter_context(closing(VllmSampler(chat, config, **{"lora_rank": 4} | (options or {}))))
        for mock in mocks:
            mock.calls.clear()
        return sampler

    with ExitStack() as stack:
        yield make


@pytest.fixture
def publish(tiny_model):
    return lambda rank, version: tiny.disturb(
        treadle.LocalLearner(tiny_model, LoraConfig(rank=rank)), 0.01 * version
    ).publish(version)


def assert_holds(mock, weights):
    held = mock.weights if weights.lora_alpha is None else mock.adapters[mock.bodies(GENERATE)[-1]["model"]]
    torch.testing.assert_close(held, dict(weights.tensors))


def hold_requests(mock):
    """Until the returned event is set."""
    release = threading.Event()
    mock.hooks[GENERATE] = lambda _: not release.wait(20)
    return release


@pytest.mark.parametrize("rank", [4, 0])
def test_a_sleeping_server_wakes_with_the_policy(attach, publish, rank):
    mock = Mock()
    mock.settings["model_config"]["enable_sleep_mode"] = True
    sampler = attach(mock)
    for version in (1, 2):  # The second update finds it asleep.
        sampler.update_weights(weights := publish(rank, version))
        sampler.release_memory()
        assert mock.asleep
    assert set(draw(sampler)[0].versions) == {2}
    assert_holds(mock, weights)

    mock.calls.clear()
    release = hold_requests(mock)
    with ThreadPoolExecutor() as pool:
        pool.submit(draw, sampler)
        runs.wait_until(lambda: mock.bodies(GENERATE))
        sampler.release_memory()
        release.set()
    assert not mock.asleep
    sampler.release_memory()
    sampler.close()
    assert not mock.asleep and not mock.adapters


@pytest.mark.parametrize("status", [400, 500])
def test_a_permanent_error_is_not_retried(attach, status):
    sampler = attach(*(mocks := [Mock(), Mock()]))
    with pytest.raises(TreadleError, match="max_model_len is 400"):
        draw(sampler, [5] * 401)
    for mock in mocks:
        mock.hooks[GENERATE] = lambda _: (status, {"error": {"message": "The prompt is too long."}})
    with pytest.raises(TreadleError, match="too long"):
        draw(sampler)
    assert sum(len(mock.bodies(GENERATE)) for mock in mocks) == 1
    assert sampler.healthy()


@pytest.mark.parametrize("loss", [lambda: DROP, lambda: time.sleep(1.5) or DROP], ids=["dropped", "late"])
def test_a_lost_resume_is_sent_again(attach, publish, loss):
    sampler = attach(mock := Mock(), control_seconds=1)
    mock.hooks["/resume"] = lambda _: mock.hooks.pop("/resume") and loss()
    sampler.update_weights(publish(0, 1))
    assert (mock.paused, len(mock.bodies("/resume")), set(draw(sampler)[0].versions)) == (False, 2, {1})


def test_an_engine_that_misses_every_resume_is_woken_later(attach, publish):
    sampler = attach(mock := Mock())
    mock.hooks["/resume"] = lambda _: DROP if len(mock.bodies("/resume")) <= replica.RESUME_TRIES else None
    with pytest.raises(TreadleError, match="No sampler is left"):
        sampler.update_weights(publish(0, 1))
    assert sampler.healthy() and not mock.paused


@pytest.mark.parametrize(
    ("route", "answer", "message"),
    [
        ("/collective_rpc", lambda: (500, "No such folder."), "weights_folder"),
        ("/collective_rpc", lambda: time.sleep(1.5) or DROP, "within 1 s"),
        ("/reset_prefix_cache", lambda: (200, {"success": False}), "prefix cache"),
    ],
)
def test_a_failed_update_leaves_the_old_policy_running(attach, publish, route, answer, message):
    sampler = attach(mock := Mock(), control_seconds=1)
    sampler.update_weights(old := publish(0, 1))
    mock.hooks[route] = lambda _: mock.hooks.pop(route) and answer()
    with pytest.raises(TreadleError, match=message):
        sampler.update_weights(publish(0, 2))
    assert len(mock.bodies("/resume")) >= 2 and sampler.healthy()
    assert set(draw(sampler)[0].versions) == {1} == {sampler.version()}
    assert_holds(mock, old)


@pytest.mark.parametrize("death", ["dies", "unhealthy"])
def test_a_dead_engines_requests_finish_elsewhere_once(attach, death):
    sampler = attach(first := Mock(), second := Mock())
    second.token, release = 8, threading.Event()
    first.hooks[GENERATE] = lambda _: release.wait(20) and DROP
    with ThreadPoolExecutor() as pool:
        drawing = pool.submit(draw, sampler, n=2)
        runs.wait_until(lambda: first.bodies(GENERATE))
        first.hooks["*"] = lambda _: DROP if death == "dies" else (500, "")
        if death == "dies":
            release.set()
        assert [sample.tokens for sample in drawing.result(10)] == [[8] * 6] * 2
    release.set()
    assert sampler.healthy()
    for seed in range(4):
        draw(sampler, seed=seed)
    assert (len(first.bodies(GENERATE)), len(second.bodies(GENERATE))) == (1, 5)
    second.hooks["*"] = lambda _: (503, "")
    with pytest.raises(TreadleError, match="No sampler is left"):
        draw(sampler)
    assert not sampler.healthy()


@pytest.mark.parametrize("rank", [4, 0])
def test_a_server_that_missed_an_update_catches_up_before_it_serves(attach, publish, rank):
    sampler = attach(first := Mock(), second := Mock())
    sampler.update_weights(publish(rank, 1))
    first.hooks["*"] = lambda _: DROP
    sampler.update_weights(weights := publish(rank, 2))
    first.hooks, second.hooks = {}, {"*": lambda _: DROP}
    assert sampler.healthy()
    assert set(draw(sampler)[0].versions) == {2}
    assert_holds(first, weights)


@pytest.mark.parametrize("rank", [4, 0])
def test_a_restart_between_health_checks_is_noticed(attach, publish, rank):
    sampler = attach(mock := Mock())
    sampler.update_weights(weights := publish(rank, 1))
    mock.restart()
    assert set(draw(sampler)[0].versions) == {1}
    assert_holds(mock, weights)


def test_a_group_keeps_to_one_server_and_no_two_draws_share_a_seed(attach):
    sampler = attach(*(mocks := [Mock(), Mock()]))

    async def together():
        asks = [(seed, turn, first) for seed in (1, 2) for turn in (5, 6) for first in (0, 4)]
        params = [(turn, SamplingParams(n=4, seed=seed, first_index=first)) for seed, turn, first in asks]
        await asyncio.gather(*(sampler.sample([9] * turn, each) for turn, each in params))

    asyncio.run(together())
    seeds = [[body["sampling_params"]["seed"] for body in mock.bodies(GENERATE)] for mock in mocks]
    assert [len(each) for each in seeds] == [4, 4]
    assert len({seed + choice for each in seeds for seed in each for choice in range(4)}) == 32


def test_an_old_adapter_stays_until_its_last_request_ends(attach, publish, tmp_path):
    sampler = attach(mock := Mock(), weights_folder=str(tmp_path))
    sampler.update_weights(publish(4, 1))
    release = hold_requests(mock)
    with ThreadPoolExecutor() as pool:
        drawing = pool.submit(draw, sampler)
        runs.wait_until(lambda: mock.bodies(GENERATE))
        sampler.update_weights(publish(4, 2))
        assert len(mock.adapters) == len(list(tmp_path.glob("*/*"))) == 2
        release.set()
        assert set(drawing.result()[0].versions) == {1}
    sampler.remove_adapter("default")
    assert not mock.adapters and not list(tmp_path.glob("*/*"))


def test_closing_ends_live_requests(attach):
    sampler = attach(mock := Mock())
    release = hold_requests(mock)
    with ThreadPoolExecutor() as pool:
        drawing = pool.submit(draw, sampler)
        runs.wait_until(lambda: mock.bodies(GENERATE))
        sampler.close()
        with pytest.raises(TreadleError, match="closed"):
            drawing.result(10)
    release.set()


@pytest.mark.parametrize(
    ("part", "change", "options", "message"),
    [
        ("model_config", {"logprobs_mode": "raw_logprobs"}, {}, "--logprobs-mode processed_logprobs"),
        ("model_config", {"dtype": "torch.bfloat16"}, {"dtype": "float32"}, "--dtype float32"),
        ("lora_config", {"max_lora_rank": 1}, {}, "--max-lora-rank 4"),
        ("model_config", {}, {"deterministic": True}, "VLLM_BATCH_INVARIANT=1"),
    ],
)
def test_a_server_that_is_set_up_otherwise_is_refused(attach, part, change, options, message):
    mock = Mock()
    mock.settings[part] |= change
    with pytest.raises(TreadleError, match=message):
        attach(mock, options=options)


def test_log_probs_that_ignore_the_temperature_are_refused(attach):
    mock = Mock()
    mock.hooks[GENERATE] = lambda body: body["sampling_params"].update(temperature=1.0)
    with pytest.raises(TreadleError, match="do not follow the temperature"):
        attach(mock)


def test_the_key_comes_from_the_environment_and_missing_routes_name_their_flag(attach, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    mock = Mock()
    mock.hooks["/server_info"] = lambda _: (404, {"detail": "Not Found"})
    with pytest.raises(TreadleError, match="VLLM_SERVER_DEV_MODE=1"):
        attach(mock)
    assert mock.key == "Bearer secret"


def test_what_vllm_cannot_do_is_refused(attach, publish):
    sampler = attach(mock := Mock())
    with pytest.raises(TreadleError, match="temperature"):
        draw(sampler, temperature=0.001)
    with pytest.raises(TreadleError, match="images"):
        draw(sampler, images=(b"picture",))
    with pytest.raises(TreadleError, match="rank 8"):
        sampler.update_weights(publish(8, 1))

    def not_finite(body):
        status, reply = mock.generate(body)
        reply["choices"][0]["logprobs"]["content"][0]["logprob"] = -9999.0
        return status, reply

    mock.hooks[GENERATE] = not_finite
    with pytest.raises(Diverged):
        draw(sampler)


def test_padding_rows_are_drawn_again_where_they_cannot_be_banned(attach, tmp_path, caplog):
    mock = Mock()
    mock.settings["speculative_config"] = {"method": "ngram"}
    with pytest.raises(TreadleError, match="only at temperature 0"):
        draw(attach(mock))
    mock.settings["device_config"]["device"] = "cuda"
    sampler = attach(mock, chat=Chat(tiny.make_model(tmp_path, vocab_size=288)))
    assert "28 head rows" in caplog.text
    mock.hooks[GENERATE] = lambda _: setattr(mock, "token", 270 if len(mock.bodies(GENERATE)) == 1 else 7)
    assert draw(sampler)[0].tokens == [7] * 6
    assert len({body["sampling_params"]["seed"] for body in mock.bodies(GENERATE)}) == 2


def test_a_cpu_server_that_would_keep_its_tied_head_is_refused_whole_models(attach, tmp_path):
    model = treadle.load_model(tiny.make_model(tmp_path, tie_word_embeddings=True), device="cpu")
    with pytest.raises(TreadleError, match="tied head"):
        attach(Mock(), chat=model.chat).update_weights(treadle.LocalLearner(model, LoraConfig(rank=0)).publish())


def test_routes_arrive_and_earlier_turns_keep_theirs(attach, tmp_path):
    folder = tiny.make_model(tmp_path, "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8)
    sampler = attach(mock := Mock(), chat=Chat(folder))
    assert draw(sampler, [5] * 4)[0].routes is None
    np.save(encoded := io.BytesIO(), routes := np.random.default_rng(0).integers(0, 4, (9, 2, 2)))

    def with_routes(body):
        status, reply = mock.generate(body)
        reply["choices"][0]["routed_experts"] = base64.b64encode(encoded.getvalue()).decode()
        return status, reply

    mock.hooks[GENERATE], earlier = with_routes, 3 - routes[:2]
    np.testing.assert_array_equal(draw(sampler, [5] * 4, prompt_routes=earlier)[0].routes, [*earlier, *routes[2:]])


def test_lazy_tensors_are_read_once_and_in_order(attach, publish, monkeypatch):
    monkeypatch.setattr(snapshots, "SHARD_BYTES", 20_000)
    sampler, weights, reads = attach(mock := Mock()), publish(0, 1), []

    class Lazy(Mapping):
        def __iter__(self):
            return iter(weights.tensors)

        def __len__(self):
            return len(weights.tensors)

        def __getitem__(self, name):
            reads.append(name)
            return weights.tensors[name]

    sampler.update_weights(replace(weights, tensors=Lazy()))
    assert reads == list(weights.tensors)
    assert_holds(mock, weights)


def test_the_nccl_handshake_with_a_queue_in_place_of_the_library(attach, publish, monkeypatch):
    wire, joined = queue.Queue(1), threading.Barrier(2, timeout=20)

    class Communicator:
        unique_id = bytes(range(128))

        def join(self, size):
            assert size == 3
            joined.wait()

        def send(self, tensors):
            for tensor in tensors.values():
                wire.put(tensor, timeout=20)

        def abort(self):
            pass

    def receive(body):
        listing = body["update_info"]
        mock.weights = {name: wire.get(timeout=20) for name in listing["names"]}
        assert mock.paused and [list(x.shape) for x in mock.weights.values()] == listing["shapes"]

    monkeypatch.setattr(nccl, "Communicator", Communicator)
    mock = Mock()
    with pytest.raises(TreadleError, match="--weight-transfer-config"):
        attach(mock, transfer="nccl")
    mock.settings["weight_transfer_config"] = {"backend": "nccl"}
    mock.hooks = {"/init_weight_transfer_engine": lambda _: joined.wait() is None, "/update_weights": receive}
    sampler = attach(mock, transfer="nccl")
    for version in (1, 2):
        sampler.update_weights(weights := publish(0, version))
        assert_holds(mock, weights)
    (start,) = (body["init_info"] for body in mock.bodies("/init_weight_transfer_engine"))
    assert (base64.b64decode(start["nccl_unique_id_b64"]), start["rank_offset"]) == (Communicator.unique_id, 1)
    assert len(mock.bodies("/finish_weight_update")) == 2 and not mock.bodies("/collective_rpc")
