import pickle

import pytest
import runs
import tinker
import tinker_clients as clients
import tiny
import torch
from tinker import types
from tinker_clients import PROBE, close_to, sampler_logprobs, train, trainer_logprobs

from treadle.server.tinker_api import futures
from treadle.server.tinker_api.clients import TinkerClient

served, user = clients.served, clients.user
PROMPT = types.ModelInput.from_ints(PROBE)


def sample(sampler, n=1, **params):
    return sampler.sample(PROMPT, n, types.SamplingParams(**{"max_tokens": 12, "seed": 1} | params)).result().sequences


def test_seeds_and_stops(user):
    sampler = user.base_sampler()
    drawn = [each.tokens for each in sample(sampler, 4, stop=[])]
    assert drawn == [each.tokens for each in sample(pickle.loads(pickle.dumps(sampler)), 4, stop=[])]
    assert len({tuple(tokens) for tokens in drawn}) == 4
    assert sample(sampler, seed=2, stop=[])[0].tokens != drawn[0]

    tokens, tokenizer = drawn[0], tiny.make_tokenizer()
    at = next(index for index, token in enumerate(tokens) if tokenizer.decode([token]).isalnum())
    for stop in [tokens[at]], tokenizer.decode([tokens[at]]), ["never said", tokenizer.decode([tokens[at]])]:
        (stopped,) = sample(sampler, stop=stop)
        assert (stopped.tokens, len(stopped.logprobs), stopped.stop_reason) == (tokens[: at + 1], at + 1, "stop")

    (endless,) = sample(sampler, stop=[], max_tokens=None, temperature=3)
    assert (len(endless.tokens), endless.stop_reason) == (512 - len(PROBE), "length")
    end = next(index for index, token in enumerate(endless.tokens) if token in (tiny.END, tiny.TURN_END))
    for stop in None, ["never said"]:
        assert sample(sampler, stop=stop, max_tokens=None, temperature=3)[0].tokens == endless.tokens[: end + 1]


def test_logprobs_match_transformers(user, tiny_oracle):
    sampler, params = user.base_sampler(), types.SamplingParams(max_tokens=4, stop=[])
    asked = {"include_prompt_logprobs": True, "topk_prompt_logprobs": 3, "topk_sample_logprobs": 2}
    response = sampler.sample(PROMPT, 1, params, **asked).result()
    (sequence,), length = response.sequences, len(PROBE)
    expected = tiny.oracle_logprobs(tiny_oracle, PROBE + sequence.tokens)[1:].tolist()
    assert (response.prompt_logprobs[0], response.topk_prompt_logprobs[0]) == (None, None)
    assert response.prompt_logprobs[1:] + sequence.logprobs == close_to(expected)
    distribution = tiny.oracle_distribution(tiny_oracle, PROBE + sequence.tokens[:-1])
    tops = (response.topk_prompt_logprobs[1:], distribution[: length - 1].topk(3))
    for found, top in tops, (sequence.topk_logprobs, distribution[length - 1 :].topk(2)):
        torch.testing.assert_close(torch.tensor(found), torch.stack([top.indices, top.values], -1), atol=1e-4, rtol=0)
    last = sampler.compute_logprobs(PROMPT, prompt_logprobs_last_n=2).result()
    assert (last[:-2], last[-2:]) == ([None] * (length - 2), close_to(expected[length - 3 : length - 1]))


def test_a_snapshot_stays_and_an_in_flight_sampler_moves(user):
    trainer = user.trainer()
    train(trainer, 0)
    frozen, moving = (trainer.save_weights_and_get_sampling_client(kind=k).result() for k in ("snapshot", "inflight"))
    before = trainer_logprobs(trainer)
    assert sampler_logprobs(moving) == close_to(before)
    train(trainer, 1)
    trainer.save_weights_and_get_sampling_client(kind="inflight").result()
    after = trainer_logprobs(trainer)
    assert after != close_to(before)
    assert (sampler_logprobs(frozen), sampler_logprobs(moving)) == (close_to(before), close_to(after))
    assert not [path for path in user.served.service.checkpoints._root.parent.rglob("*") if path.is_file()]


def test_what_cannot_be_sampled_is_refused_by_name(user):
    sampler, params = user.base_sampler(), types.SamplingParams(max_tokens=2)
    image = types.ModelInput(chunks=[types.ImageChunk(data=b"x", format="png", expected_tokens=3)])
    grid = types.TensorData.from_torch(torch.ones(len(PROBE) - 1, 1, dtype=torch.long))
    failures = {
        "image": sampler.sample(image, 1, params),
        "target_prompt_logprobs": sampler.sample(PROMPT, 1, params, target_prompt_logprobs=grid),
        "prompt_alt_tokens_k": sampler.sample(PROMPT, 1, params, prompt_alt_tokens_k=2),
        "limits.samples": sampler.sample(PROMPT, 129, params),
        "limits.top_logprobs": sampler.sample(PROMPT, 1, params, topk_sample_logprobs=65),
        "limits.tokens": sampler.sample(PROMPT, 1, types.SamplingParams(max_tokens=512)),
        "top_p": sampler.sample(PROMPT, 1, types.SamplingParams(top_p=2)),
        "vocabulary": sampler.sample(types.ModelInput.from_ints([999]), 1, params),
    }
    for words, future in failures.items():
        with pytest.raises(tinker.TinkerError, match=words):
            future.result()


def test_a_repeated_request_draws_once_and_old_results_are_dropped(user, monkeypatch):
    monkeypatch.setattr(futures, "MOST_READ", 5)
    sampler = user.base_sampler()
    body = {"sampling_session_id": sampler._sampling_session_id, "seq_id": 10**18, "prompt": PROMPT.model_dump()}
    first, again = (user.post("asample", body | {"sampling_params": {"max_tokens": 9}}) for _ in range(2))
    assert user.collect(first).content == user.collect(again).content
    for each in [sampler.sample(PROMPT, 1, types.SamplingParams(max_tokens=1, seed=seed)) for seed in range(40)]:
        each.result()
    (session,) = [
        each for each in user.served.service.sessions._open.values() if each.id in body["sampling_session_id"]
    ]
    assert len(session.held[TinkerClient].futures) == 5
    assert user.collect(first).status_code == 410
    monkeypatch.setattr(futures, "READ_SECONDS", 0)
    user.post("session_heartbeat", {"session_id": session.id}).raise_for_status()
    assert len(session.held[TinkerClient].futures) == 0


def test_cancelling_a_sample_ends_its_work(user):
    body = {"sampling_session_id": user.base_sampler()._sampling_session_id, "seq_id": 0, "num_samples": 128}
    submitted = user.post("asample", body | {"prompt": PROMPT.model_dump(), "sampling_params": {"stop": []}})
    user.post("cancel_future", submitted.json()).raise_for_status()
    assert user.collect(submitted).json() == {"error": "The request was cancelled.", "category": "user"}
    runs.wait_until(lambda: not user.served.service.unfinished)
