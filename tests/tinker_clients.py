"""The real Tinker SDK, and its protocol by hand, against a server on loopback."""

import contextlib
import os
import uuid

import httpx
import numpy as np
import pytest
import servers
import tinker
import tiny
from tinker import types
from tinker.proto.request_conv import forward_backward_request_to_proto

ADAM = types.AdamParams(learning_rate=1e-2, eps=1e-4)  # A large eps keeps rounding noise from deciding an update.


@contextlib.contextmanager
def serving(model, state, start=servers.in_thread, **settings):
    with start(model, state, **settings) as served, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TINKER_BASE_URL", served.url)
        yield served


@pytest.fixture(scope="module")
def served(tiny_folder, tmp_path_factory):
    with serving(tiny_folder, tmp_path_factory.mktemp("state")) as served:
        yield served


@pytest.fixture
def user(served):
    with User(served) as user:
        yield user


class User(tinker.ServiceClient):
    """A tenant of its own, unless it is given a key."""

    def __init__(self, served, key=None):
        assert os.environ["TINKER_BASE_URL"].startswith("http://127.0.0.1:")
        self.served, self.key = served, key or f"tml-{uuid.uuid4().hex}"
        super().__init__(base_url=served.url, api_key=self.key)

    @property
    def rest(self):
        return tinker.RestClient(base_url=self.served.url, api_key=self.key)

    def trainer(self, rank=4, seed=0, **options):
        return self.create_lora_training_client(self.served.model, rank=rank, seed=seed, **options).result()

    def base_sampler(self):
        return self.create_sampling_client(base_model=self.served.model).result()

    def post(self, route, body):
        content = {"content": body} if isinstance(body, bytes) else {"json": body}
        return httpx.post(f"{self.served.url}/api/v1/{route}", headers={"X-API-Key": self.key}, timeout=40, **content)

    def collect(self, submitted):
        return self.post("retrieve_future", submitted.raise_for_status().json())


def datum(tokens, **inputs):
    arrays = {"target_tokens": np.array(tokens[1:])} | {name: np.asarray(values) for name, values in inputs.items()}
    return types.Datum(model_input=types.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=arrays)


def batch(seed=0, size=3):
    lengths = [6 + index % 5 for index in range(size)]
    return [datum(tiny.random_tokens(n + 1, seed * 1000 + i), weights=np.ones(n)) for i, n in enumerate(lengths)]


def encoded(model_id, seq_id, data):
    given = types.ForwardBackwardInput(data=data, loss_fn="cross_entropy")
    request = types.ForwardBackwardRequest(forward_backward_input=given, model_id=model_id, seq_id=seq_id)
    return forward_backward_request_to_proto(request).SerializeToString()


def train(trainer, *seeds):
    """One step for each seed, all submitted before any is awaited."""
    futures = [(trainer.forward_backward(batch(seed), "cross_entropy"), trainer.optim_step(ADAM)) for seed in seeds]
    return [(each.result().metrics["loss:sum"], step.result().metrics["grad_norm"]) for each, step in futures]


PROBE = tiny.random_tokens(12, seed=99)


def trainer_logprobs(trainer):
    output = trainer.forward([datum(PROBE, weights=np.ones(len(PROBE) - 1))], "cross_entropy").result()
    return output.loss_fn_outputs[0]["logprobs"].tolist()


def sampler_logprobs(sampler):
    return sampler.compute_logprobs(types.ModelInput.from_ints(PROBE)).result()[1:]


def close_to(values):
    return pytest.approx(values, abs=2e-4)


def download(user, path, folder):
    folder.mkdir(exist_ok=True)
    for name, url in user.rest.get_external_weights_urls(path).result().urls.items():
        (folder / name).write_bytes(httpx.get(url).raise_for_status().content)
    return folder
