"""A real vLLM, whose interpreter is VLLM_PYTHON. `make test-vllm` runs these."""

import asyncio
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import httpx
import numpy as np
import pytest
import runs
import tiny
from engine import test_sampler_contract as contract
from vllm_sampler import peers
from vllm_sampler.session import PROMPT, assert_drawn_by, draw, run_session

import treadle
from treadle import LoraConfig, SamplingParams, TreadleError
from treadle.chat import Chat
from treadle.vllm.config import KEY_VARIABLE, VllmConfig
from treadle.vllm.launch import Launched
from treadle.vllm.sampler import VllmSampler

PYTHON = os.environ.get("VLLM_PYTHON")
pytestmark = [pytest.mark.skipif(not PYTHON, reason="needs vLLM: run `make test-vllm`"), pytest.mark.timeout(900)]
globals().update({name: test for name, test in vars(contract).items() if name.startswith("test_")})


@pytest.fixture(scope="module")
def tiny_folder(tmp_path_factory):
    return peers.make_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def tiny_model(tiny_folder):
    return treadle.load_model(tiny_folder, device="cpu")


@pytest.fixture(scope="module")
def tiny_oracle(tiny_folder):
    return tiny.oracle(tiny_folder).requires_grad_(False)


@pytest.fixture(scope="module")
def url(tiny_model, tmp_path_factory):
    """VLLM_URL saves the wait for a launch: it names a server on a folder from `peers.make_model`."""
    if running := os.environ.get("VLLM_URL"):
        yield running
        return
    config, scratch = VllmConfig(launch=True, python=PYTHON), tmp_path_factory.mktemp("vllm")
    server = Launched(tiny_model.chat, config, scratch, lora_rank=8, dtype="float32", deterministic=False)
    with closing(server), pytest.MonkeyPatch.context() as patch:
        patch.setenv(KEY_VARIABLE, server.key)
        yield server.url


@pytest.fixture
def new_sampler(url, tiny_model):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(closing(VllmSampler(tiny_model.chat, VllmConfig(urls=(url,)), lora_rank=8)))


@pytest.fixture
def sampler(new_sampler):
    return new_sampler()


def test_the_recorded_session(url, new_sampler, tiny_model):
    new_sampler().close()  # An earlier test may have left its weights there.
    with peers.serving(recorder := peers.Recorder(url)) as proxy:
        run_session(proxy, tiny_model)
    if os.environ.get("VLLM_RECORD"):
        lines = (json.dumps(exchange, separators=(",", ":")) + "\n" for exchange in recorder.exchanges)
        peers.RECORDING.write_text("".join(lines))
    assert [each["route"] for each in recorder.exchanges] == [each["route"] for each in peers.recorded()]


def test_other_weights_of_the_same_shape_are_refused(url, tmp_path):
    folder = peers.make_model(tmp_path, edit=lambda model: model.model.layers[1].mlp.up_proj.weight.mul_(1.1))
    with pytest.raises(TreadleError, match="Start it on the same weights"):
        VllmSampler(Chat(folder), VllmConfig(urls=(url,)), lora_rank=4)


@pytest.mark.parametrize("rank", [4, 0])
def test_the_policy_survives_the_sleep_routes(sampler, url, tiny_model, rank):
    """A CPU build has no sleep mode to turn on, but its routes still stop the engine and clear its cache."""
    learner = tiny.disturb(treadle.LocalLearner(tiny_model, LoraConfig(rank=rank)))
    sampler.update_weights(learner.publish(3))
    (replica,) = sampler._fleet.replicas
    replica.facts = replace(replica.facts, sleeps=True)
    sampler.release_memory()
    assert httpx.get(f"{url}/is_sleeping", trust_env=False).json()["is_sleeping"]
    assert_drawn_by(learner, draw(sampler)[0], 3)


@pytest.mark.parametrize("rank", [4, 0])
def test_each_token_has_the_version_that_drew_it(sampler, url, tiny_model, rank):
    prompt = PROMPT[:20]
    old, new = (tiny.disturb(treadle.LocalLearner(tiny_model, LoraConfig(rank=rank)), size) for size in (0.05, 0.1))
    sampler.update_weights(old.publish(1))
    with ThreadPoolExecutor() as pool:
        drawing = pool.submit(draw, sampler, prompt, max_tokens=300, n=2)
        time.sleep(0.3)
        sampler.update_weights(new.publish(2))
        sample = drawing.result()[0]
    rows = [tiny.row(prompt, sample.tokens, temperature=0.7)]
    scores = [learner.forward(rows).logprobs[0][len(prompt) :] for learner in (old, new)]
    np.testing.assert_allclose(sample.logprobs, np.where(np.array(sample.versions) == 1, *scores), atol=5e-4)
    assert set(sample.versions) == ({1} if rank else {1, 2})


def test_a_prompt_is_scored_while_others_are_sampled(sampler, tiny_oracle):
    async def together():
        asks = [SamplingParams(n=2, max_tokens=20, prompt_logprobs=scored) for scored in (False, True, True, False)]
        return await asyncio.gather(*(sampler.sample(PROMPT, params) for params in asks))

    scores = asyncio.run(together())[1][0].prompt_logprobs
    np.testing.assert_allclose(scores[1:], tiny.oracle_logprobs(tiny_oracle, PROMPT)[1:], atol=1e-4)


def test_scopes_share_no_prefix(sampler):
    prompt, params = tiny.random_tokens(300, seed=time.time_ns()), SamplingParams(max_tokens=1)
    cached = [asyncio.run(sampler.sample(prompt, params, scope=scope))[0].cached_tokens for scope in ("a/@", "b", "b")]
    assert cached[:2] == [0, 0] and cached[2] >= 256


def train(run_config, tmp_path, **changes):
    rows = [{"prompt": f"{index} " + "long question " * 20, "answer": ""} for index in range(4)]
    data = {"train": tiny.write_lines(tmp_path / "long.jsonl", rows)}
    steps = runs.steps(treadle.train(run_config | {"data": data, "steps": 3} | changes))
    records = [record for record in runs.records(run_config["out"]) if record["step"]]
    assert min(record["mask"].index(1) for record in records) > 256
    assert {max(record["versions"]) for record in records} == {0, 1, 2}
    gaps = [step["gap/mean_abs"] for step in steps]
    print("gap/mean_abs:", gaps)
    assert len(gaps) == 3 and max(gaps) < 1e-3


@pytest.mark.parametrize("rank", [4, 0])
def test_real_steps_train_through_a_running_server(url, run_config, tmp_path, rank):
    train(run_config, tmp_path, vllm={"urls": [url]}, lora={"rank": rank})


def test_a_launched_server_trains_a_tied_and_padded_head(run_config, tmp_path):
    model = peers.make_model(tmp_path / "padded", vocab_size=320, tie_word_embeddings=True)
    vllm = {"launch": True, "python": PYTHON, "options": {"max_num_seqs": 8}}
    train(run_config, tmp_path, model=model, vllm=vllm, lora={"rank": 0})


def test_speculative_decoding_keeps_the_log_probs(tiny_model):
    """Greedy, since a CPU build gets any other temperature wrong."""
    speculation = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    config = VllmConfig(launch=True, python=PYTHON, options={"speculative_config": speculation})
    learner = tiny.disturb(treadle.LocalLearner(tiny_model, LoraConfig(rank=0)))
    with closing(VllmSampler(tiny_model.chat, config, lora_rank=0)) as sampler:
        sampler.update_weights(learner.publish(1))
        (sample,) = draw(sampler, max_tokens=40, temperature=0)
    scored = learner.forward([tiny.row(PROMPT, sample.tokens)]).logprobs[0][len(PROMPT) :]
    np.testing.assert_allclose(sample.logprobs, scored, atol=1e-4)
    assert sample.versions == [1] * 40
