"""Images in the server's requests, from real clients."""

import asyncio
from contextlib import closing

import httpx
import numpy as np
import openai
import pytest
import tinker_clients
import tiny
from tinker import types
from tiny_vision import asking, picture

import treadle

IMAGE = picture()
KEY = {"X-API-Key": "k"}


@pytest.fixture(scope="module")
def server(seeing_folder, tmp_path_factory):
    with tinker_clients.serving(seeing_folder, tmp_path_factory.mktemp("state")) as served:
        yield served


@pytest.fixture
def prompt(seeing_model):
    return seeing_model.chat.encode(asking(IMAGE))


def test_the_sampler_api_and_openai_see_the_image_and_the_row_trains(server, prompt, seeing_oracle):
    asked = {"messages": asking(IMAGE), "max_tokens": 3, "seed": 1}
    with (
        httpx.Client(base_url=server.url, headers=KEY) as http,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="k") as client,
    ):
        (sample,) = http.post(f"/samplers/{server.model}/sample", json=asked).raise_for_status().json()["sequences"]
        expected = seeing_oracle.logprobs(prompt + sample["tokens"], [IMAGE])[len(prompt) :]
        np.testing.assert_allclose(sample["logprobs"], expected, atol=1e-4)
        (choice,) = client.chat.completions.create(model=server.model, logprobs=True, **asked).choices
        np.testing.assert_allclose([each.logprob for each in choice.logprobs.content], expected, atol=1e-4)

        session = http.post("/sessions").json()["id"]
        adapter = http.post(f"/sessions/{session}/adapters", json={}).json()["id"]
        batch = {"rows": [sample["row"]], "advantages": [1.0]}
        loss = http.post(f"/adapters/{adapter}/forward_backward", json=batch).json()["loss"]
        assert loss == pytest.approx(-1, abs=1e-3)  # Every ratio is 1, so the learner saw what the sampler saw.


def test_a_request_cannot_name_a_file(server, tmp_path):
    (tmp_path / "a.png").write_bytes(IMAGE)
    for source in (str(tmp_path / "a.png"), {"path": str(tmp_path / "a.png")}, {"url": (tmp_path / "a.png").as_uri()}):
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": source}]}]
        reply = httpx.post(
            f"{server.url}/v1/chat/completions", json={"model": server.model, "messages": messages}, headers=KEY
        )
        assert reply.is_client_error and "data URL" in reply.text


def test_treadles_own_clients_send_images(server, prompt, seeing_oracle):
    with closing(treadle.Connection(server.url, server.model)) as connection:
        params = treadle.SamplingParams(max_tokens=3, seed=1, images=(IMAGE,))
        (sample,) = asyncio.run(treadle.RemoteSampler(connection).sample(prompt, params))
        scored = treadle.RemoteLearner(connection).forward([tiny.row(prompt, sample.tokens, images=(IMAGE,))])
    expected = seeing_oracle.logprobs(prompt + sample.tokens, [IMAGE])[len(prompt) :]
    np.testing.assert_allclose([sample.logprobs, scored.logprobs[0][len(prompt) :]], [expected] * 2, atol=1e-4)


def test_tinker_image_chunks(server, seeing_model, seeing_oracle):
    block = seeing_model.chat.vision.tokens(IMAGE).tolist()
    tokens, text = [5, *block, 6, 7], types.EncodedTextChunk
    image = types.ImageChunk(data=IMAGE, format="png", expected_tokens=len(block))
    chunks = types.ModelInput(chunks=[text(tokens=[5]), image, text(tokens=[6, 7])])
    expected = seeing_oracle.logprobs([*tokens, 8], [IMAGE])
    with tinker_clients.User(server) as service:
        sampled = service.create_sampling_client(base_model=server.model).result().compute_logprobs(chunks).result()
        np.testing.assert_allclose(sampled[1:], expected[1:-1], atol=1e-4)
        inputs = {"target_tokens": [*tokens[1:], 8], "weights": [1.0] * len(tokens)}
        trainer = service.trainer(rank=2)
        output = trainer.forward_backward([types.Datum(model_input=chunks, loss_fn_inputs=inputs)], "cross_entropy")
        np.testing.assert_allclose(output.result().loss_fn_outputs[0]["logprobs"].tolist(), expected[1:], atol=1e-4)
