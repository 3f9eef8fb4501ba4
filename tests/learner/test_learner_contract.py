"""What every Learner promises, with unpacked transformers + PEFT rows as the oracle."""

from contextlib import ExitStack, closing
from dataclasses import replace

import families
import numpy as np
import peft
import pytest
import servers
import tiny
import torch
from tiers import slow

import treadle
from treadle import AdamStep, LearnerConfig, LoraConfig, Row, TreadleError
from treadle.model.peft_files import write_peft

POLICIES = {
    "lora": LoraConfig(rank=4, alpha=8),
    "some targets and the head": LoraConfig(rank=2, targets=("q_proj", "v_proj", "up_proj", "lm_head")),
    "all weights": LoraConfig(rank=0),
}
# With so large an eps, an update is the gradient times lr / eps, so the protocol alone can show the gradient.
PLAIN_DESCENT = AdamStep(lr=1e6, betas=(0.0, 0.0), eps=1e6, clip=0)


@pytest.fixture(params=["local", "remote", slow("cluster"), "transformers"])
def new_learner(request, tmp_path_factory):
    def make(model, lora=None, config=None):
        if request.param == "local":
            return treadle.LocalLearner(model, lora, config)
        dtype = str(model.decoder.dtype).removeprefix("torch.")
        if request.param == "transformers":
            return treadle.LocalLearner(
                treadle.load_model(model.chat, dtype=dtype, backend="transformers"), lora, config
            )
        if request.param == "cluster":
            placed = request.getfixturevalue("placed")
            from treadle.workers.ray.learner import ClusterLearner

            setup = replace(placed.setup, model=model.chat.model, dtype=dtype, learner=config or LearnerConfig())
            return ClusterLearner(placed.ranks(), setup, model.chat, lora or LoraConfig())
        if lora and not lora.rank:
            pytest.skip("A server trains only adapters.")
        settings = {"dtype": dtype, "learner": config or {}}
        server = stack.enter_context(servers.in_thread(model.chat.model, tmp_path_factory.mktemp("state"), **settings))
        return treadle.RemoteLearner(stack.enter_context(closing(treadle.Connection(server.url, server.model))), lora)

    with ExitStack() as stack:
        yield make


def disturbed(learner, model, lora, folder):
    tiny.disturb(treadle.LocalLearner(model, lora)).save(folder)
    learner.load(folder)
    return learner


def branching_rows(seed=0):
    """Shared prompts, shared answers, a duplicate, a row inside another, a gap in a mask and a row with no score."""
    generator = np.random.default_rng(seed)
    first, second, answer = tiny.random_tokens(20), tiny.random_tokens(12) + [4] * 9, tiny.random_tokens(15, 1)
    sequences = [(first, answer), (first, answer), (first, answer[:6]), (first, [*answer[:3], 9, 9]), (second, answer)]
    rows = [tiny.row(*pair) for pair in [*sequences, (second, [5]), ([8], [9, 10]), (first, [])]]
    rows[4].mask[24:28] = False
    rows = [
        Row(
            tokens=r.tokens,
            mask=r.mask,
            temperature=0.5 + i % 3 / 2,
            inputs={"w": generator.normal(size=len(r.mask)) / 10},
        )
        for i, r in enumerate(rows)
    ]
    return [rows[index] for index in generator.permutation(len(rows))]


def weighted(scores):
    return (scores.inputs["w"] * (scores.logprobs + 0.3 * scores.entropy)).sum(), {
        "tokens": torch.ones_like(scores.logprobs).sum()
    }


def snapshot(learner, **adapter):
    return {name: tensor.clone() for name, tensor in learner.publish(**adapter).tensors.items()}


def as_transformers(learner, folder, scratch):
    weights, model = learner.publish(), tiny.oracle(folder)
    if weights.lora_alpha is None:
        model.load_state_dict(weights.tensors, strict=False)
        return model
    write_peft(weights, folder, scratch)
    return peft.PeftModel.from_pretrained(model, scratch, is_trainable=True)


def oracle_backward(model, rows):
    total = 0.0
    for row in rows:
        distribution = tiny.oracle_distribution(model, row.tokens.tolist(), row.temperature)[:-1]
        values = distribution.gather(-1, torch.tensor(row.tokens[1:, None]))[:, 0]
        values = values - 0.3 * (distribution.exp() * distribution).sum(-1)
        loss = (values * torch.tensor(row.inputs["w"] * row.mask)[1:]).sum()
        loss.backward()
        total += loss.item()
    return total


def trainable(model):
    return {name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(("budget", "recompute"), [slow(1, False), (45, True), (10_000, False)])
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("family", "shape"),
    [("llama", {"tie_word_embeddings": True, "attention_bias": True}), ("qwen3", {"head_dim": 8}), ("gemma2", {})],
)
def test_the_gradient_is_that_of_unpacked_rows(new_learner, family, shape, policy, budget, recompute, tmp_path):
    folder, rows = tiny.make_model(tmp_path / "model", family, pad_token_id=None, **shape), branching_rows(budget)
    config = LearnerConfig(token_budget=budget, recompute=recompute)
    model, lora = treadle.load_model(folder), POLICIES[policy]
    learner = disturbed(new_learner(model, lora, config), model, lora, tmp_path)
    reference, before = as_transformers(learner, folder, tmp_path), snapshot(learner)
    result = learner.forward_backward(rows, weighted)
    norm = learner.optim_step(PLAIN_DESCENT)

    assert result.metrics["loss"] == pytest.approx(oracle_backward(reference, rows), abs=1e-4)
    assert result.metrics["tokens"] == sum(row.mask.sum() for row in rows)
    expected = {name: parameter.grad for name, parameter in trainable(reference).items()}
    gradient = {name: before[name] - after for name, after in snapshot(learner).items()}
    torch.testing.assert_close(gradient, expected, atol=3e-5, rtol=1e-3)
    assert norm == pytest.approx(float(torch.nn.utils.get_total_norm(expected.values())), rel=1e-4)


@pytest.mark.parametrize("new_learner", ["remote", slow("cluster")], indirect=True)
@pytest.mark.parametrize("rank", [2, 0])
@pytest.mark.parametrize("name", ["qwen3.5 with experts", "gemma 4", "gpt-oss", "deepseek-v3", "lfm2"])
def test_each_kind_of_layer_trains_on_a_server_and_in_shards_as_it_does_here(new_learner, name, rank, tmp_path):
    model, lora = treadle.load_model(families.make(tmp_path / "model", name)), LoraConfig(rank=rank)
    config, results = LearnerConfig(token_budget=45, recompute=not rank), []
    for make in (treadle.LocalLearner, new_learner):
        learner = disturbed(make(model, lora, config), model, lora, tmp_path)
        learner.forward_backward(branching_rows(), weighted)
        learner.optim_step(PLAIN_DESCENT)
        results.append(snapshot(learner))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_float16_keeps_a_gradient_that_is_too_small_for_it(new_learner, tiny_folder):
    rows, norms = branching_rows(), []
    for dtype in ("float16", "float32"):
        learner = new_learner(treadle.load_model(tiny_folder, dtype=dtype), LoraConfig(rank=4))
        learner.forward_backward([replace(row, inputs={"w": row.inputs["w"] * 1e-7}) for row in rows], weighted)
        norms.append(learner.optim_step(AdamStep()))
    assert norms[0] == pytest.approx(norms[1], rel=0.02)


def test_updates_are_those_of_torch_adamw_with_clipping(new_learner, tiny_model, tiny_folder, tmp_path):
    learner, rows = disturbed(new_learner(tiny_model), tiny_model, POLICIES["lora"], tmp_path), branching_rows()
    reference = as_transformers(learner, tiny_folder, tmp_path)
    adam = torch.optim.AdamW(trainable(reference).values(), lr=0.01, betas=(0.8, 0.9), eps=1e-4, weight_decay=0.1)
    for _ in range(3):
        for half in (rows[:4], rows[4:]):  # Gradients add up until the update.
            learner.forward_backward(half, weighted)
        assert learner.optim_step(AdamStep(lr=0.01, betas=(0.8, 0.9), eps=1e-4, weight_decay=0.1, clip=0.5)) > 0.5
        oracle_backward(reference, rows)
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        adam.step()
        adam.zero_grad()
    torch.testing.assert_close(snapshot(learner), trainable(reference), atol=2e-5, rtol=0)


def test_a_row_scores_the_same_whatever_its_neighbours(new_learner, tiny_model, tiny_oracle):
    learner, row = new_learner(tiny_model), tiny.row(tiny.random_tokens(9), tiny.random_tokens(7, 1))
    expected = tiny.oracle_logprobs(tiny_oracle, row.tokens) * torch.tensor(row.mask)
    for neighbours in ([], [tiny.row([3], [3] * 30)], [tiny.row([3], [4] * 5), tiny.row(row.tokens[:11], [3, 3])]):
        np.testing.assert_allclose(learner.forward([*neighbours, row]).logprobs[-1], expected, atol=2e-5)


def test_nothing_to_train_on_is_a_step_of_zero(new_learner, tiny_model):
    learner = new_learner(tiny_model)
    before = snapshot(learner)
    for rows in ([], [tiny.row([5, 6], [])]):
        assert learner.forward_backward(rows, weighted).computed_tokens == 0
        assert learner.optim_step(AdamStep()) == 0
    torch.testing.assert_close(snapshot(learner), before, atol=0, rtol=0)


def test_adapters_train_apart_and_leave_the_model_alone(new_learner, tiny_model):
    together, alone, rows = new_learner(tiny_model), new_learner(tiny_model), branching_rows()
    base = together.forward(rows, adapter=None).logprobs
    together.add_adapter("other", POLICIES["some targets and the head"])
    for _ in range(2):
        together.forward_backward(rows, weighted)
        together.forward_backward(rows[:3], weighted, adapter="other")
        together.optim_step(AdamStep(lr=0.1), adapter="other")
        alone.forward_backward(rows, weighted)
        for learner in (together, alone):
            learner.optim_step(AdamStep(lr=0.01))
    torch.testing.assert_close(snapshot(together), snapshot(alone), atol=0, rtol=0)
    np.testing.assert_equal(together.forward(rows, adapter=None).logprobs, base)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("policy", POLICIES)
def test_moments_and_masters_come_back(new_learner, tiny_folder, policy, dtype, tmp_path):
    model, rows = treadle.load_model(tiny_folder, dtype=dtype), branching_rows()
    unbroken, resumed = new_learner(model, POLICIES[policy]), new_learner(model)

    def train(learner):
        for _ in range(3):
            learner.forward_backward(rows, weighted)
            learner.optim_step(AdamStep(lr=3e-4))

    train(unbroken)
    unbroken.save(tmp_path)
    resumed.load(tmp_path)
    train(unbroken)
    train(resumed)
    assert resumed.publish().version == 6
    torch.testing.assert_close(snapshot(resumed), snapshot(unbroken), atol=0, rtol=0)


def test_a_gradient_that_is_not_finite_changes_nothing(new_learner, tiny_model):
    learner = new_learner(tiny_model)
    before = snapshot(learner)
    learner.forward_backward(branching_rows(), lambda scores: (scores.logprobs.sum() * np.nan, {}))
    with pytest.raises(TreadleError, match="not finite"):
        learner.optim_step(AdamStep())
    assert learner.optim_step(AdamStep()) == 0
    torch.testing.assert_close(snapshot(learner), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (tiny.row([], [5, 6]), "first token"),
        (tiny.row([5], [tiny.VOCAB]), "outside the vocabulary"),
        (tiny.row([5], [6], targets=np.ones(3, int)), "differ in length"),
        (tiny.row([5], [6], temperature=0), "temperature"),
    ],
)
def test_a_bad_row_is_named(new_learner, tiny_model, row, message):
    with pytest.raises(TreadleError, match=f"Row 0 .*{message}"):
        new_learner(tiny_model).forward([row])
