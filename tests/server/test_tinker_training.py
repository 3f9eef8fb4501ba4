import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import peft
import pytest
import tinker
import tinker_clients as clients
import tiny
import torch
from tinker import types
from tinker_clients import ADAM, User, batch, close_to, datum, encoded, train, trainer_logprobs

from treadle.server.tinker_api import futures, order

served, user = clients.served, clients.user


def as_peft(user, trainer, folder):
    clients.download(user, trainer.save_weights_external(folder.name).result().path, folder)
    return peft.PeftModel.from_pretrained(tiny.oracle(user.served.model), folder, is_trainable=True)


def gradient_norm(model, loss):
    gradients = torch.autograd.grad(loss, [each for each in model.parameters() if each.requires_grad])
    return float(torch.nn.utils.get_total_norm(gradients))


def ppo(ratio, advantages, low, high):
    return -torch.minimum(ratio * advantages, ratio.clamp(low, high) * advantages)


def gspo(lp, q, a, low, high):
    return ppo(((lp - q)[3:].mean().detach() + lp - lp.detach()).exp(), a, low, high)


def stable_reinforce(lp, q, a, coefficient):
    ratio = (lp - q).exp()
    return (-ratio.detach().clamp(max=4) * lp * a + coefficient * (ratio - 1 - ratio.log()))[3:]


def bounds(low, high):
    return {"clip_low_threshold": low, "clip_high_threshold": high}


FORMULAS = [
    ("importance_sampling", None, lambda lp, q, a: -(lp - q).exp() * a),
    ("ppo", None, lambda lp, q, a: ppo((lp - q).exp(), a, 0.8, 1.2)),
    ("ppo", bounds(0.5, 1.1), lambda lp, q, a: ppo((lp - q).exp(), a, 0.5, 1.1)),
    ("cispo", None, lambda lp, q, a: -(lp - q).detach().exp().clamp(0, 4) * lp * a),
    ("cispo", bounds(0.9, 1.5), lambda lp, q, a: -(lp - q).detach().exp().clamp(0.9, 1.5) * lp * a),
    ("dro", None, lambda lp, q, a: (-lp * a + 0.025 * (lp - q) ** 2)[3:]),
    ("dro", {"beta": 1.0}, lambda lp, q, a: (-lp * a + 0.5 * (lp - q) ** 2)[3:]),
    ("gspo", None, lambda *given: gspo(*given, 1 - 3e-4, 1 + 4e-4)),
    ("gspo", bounds(0.1, 9.0), lambda *given: gspo(*given, 0.1, 9.0)),
    ("stable_reinforce", None, lambda *given: stable_reinforce(*given, 0.01)),
    ("stable_reinforce", {"kl_coeff": 1.0}, lambda *given: stable_reinforce(*given, 1.0)),
]


def rollouts(model, name, seed):
    """Datums whose first three positions are prompt, and for each the log-probs, sampler's log-probs and advantages."""
    data, given, generator = [], [], torch.Generator().manual_seed(seed)
    for length in 9, 14, 11:
        tokens, sampled = tiny.random_tokens(length + 1, seed + length), (torch.arange(length) >= 3).float()
        lp = tiny.oracle_logprobs(model, tokens)[1:]
        noise, advantages = torch.randn(2, length, generator=generator) * sampled
        q = (lp.detach() + noise) * sampled
        extra = {"sequence_ratio_mask": sampled} if name == "gspo" else {}
        data.append(datum(tokens, logprobs=q, advantages=advantages, **extra))
        given.append((lp, q, advantages))
    return data, given


def test_each_loss_and_its_gradient_follow_the_formula(user, tmp_path):
    trainer = user.trainer()
    train(trainer, 0)
    model = as_peft(user, trainer, tmp_path / "adapter")
    for name, config, formula in FORMULAS:
        data, given = rollouts(model, name, seed=0)
        loss = sum(formula(*each).sum() for each in given)
        passes = trainer.forward(data, name, config), trainer.forward_backward(data, name, config)
        norm = trainer.optim_step(types.AdamParams(learning_rate=0)).result().metrics["grad_norm"]
        assert [each.result().metrics["loss:sum"] for each in passes] == pytest.approx([loss.item()] * 2, 1e-3), name
        assert norm == pytest.approx(gradient_norm(model, loss), 1e-3), name


@pytest.mark.parametrize("options", [{}, {"train_unembed": False, "train_attn": False, "rank": 2}])
def test_losses_and_updates_match_transformers_with_peft(user, tmp_path, options):
    trainer = user.trainer(**options)
    model = as_peft(user, trainer, tmp_path / "before")
    config = model.peft_config["default"]
    assert (config.r, config.lora_alpha) == (options.get("rank", 4), 32)
    assert len(config.target_modules) == (3 if options else 8)
    parameters = [each for each in model.parameters() if each.requires_grad]
    adam = torch.optim.AdamW(parameters, lr=1e-3, betas=(0.8, 0.95), eps=1e-4, weight_decay=0.1)
    settings = types.AdamParams(learning_rate=1e-3, beta1=0.8, eps=1e-4, weight_decay=0.1, grad_clip_norm=5)
    for step in range(3):
        for half in range(2):
            data, given = rollouts(model, "importance_sampling", seed=2 * step + half)
            loss = sum((-(lp - q).exp() * a).sum() for lp, q, a in given)
            loss.backward()
            output = trainer.forward_backward(data, "importance_sampling").result()
            assert output.metrics["loss:sum"] == pytest.approx(loss.item(), 1e-3)
            for found, (lp, _, _) in zip(output.loss_fn_outputs, given, strict=True):
                assert found["logprobs"].tolist() == close_to(lp.tolist())
        norm = torch.nn.utils.clip_grad_norm_(parameters, 5)
        adam.step()
        adam.zero_grad()
        assert trainer.optim_step(settings).result().metrics["grad_norm"] == pytest.approx(norm.item(), 1e-3)
    trained = as_peft(user, trainer, tmp_path / "after")
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=2e-5, rtol=0)


def test_several_targets_for_a_position_and_custom_losses(user, tmp_path):
    trainer, tokens = user.trainer(), tiny.random_tokens(8)
    model = as_peft(user, trainer, tmp_path / "adapter")
    targets, weights = torch.zeros(8, 5, dtype=torch.long), torch.zeros(8, 5, dtype=torch.long)
    targets[5:, 1:3], weights[5:, 1:3] = torch.arange(10, 16).view(3, 2), torch.tensor([2, -1])
    inputs = {"target_tokens": targets, "weights": weights}
    wide = types.Datum(model_input=types.ModelInput.from_ints(tokens), loss_fn_inputs=inputs)
    assert wide.loss_fn_inputs["weights"].sparse_crow_indices is not None

    def scored():
        return tiny.oracle_distribution(model, tokens).gather(1, targets)

    def norm():
        return trainer.optim_step(types.AdamParams(learning_rate=0)).result().metrics["grad_norm"]

    output = trainer.forward_backward([wide], "cross_entropy").result()
    torch.testing.assert_close(output.loss_fn_outputs[0]["logprobs"].to_torch(), scored(), atol=1e-4, rtol=0)
    assert norm() == pytest.approx(gradient_norm(model, -(weights * scored()).sum()), 1e-3)
    custom = trainer.forward_backward_custom([wide], lambda _, logprobs: (logprobs[0].square().mean(), {})).result()
    assert custom.metrics["loss:sum"] == pytest.approx(scored().square().mean().item(), 1e-4)
    assert norm() == pytest.approx(gradient_norm(model, scored().square().mean()), 1e-3)


def test_experts_train_with_the_mlp(tmp_path):
    shape = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    with (
        clients.serving(tiny.make_model(tmp_path / "moe", "qwen3_moe", **shape), tmp_path) as served,
        User(served) as user,
    ):
        trainer = user.trainer(train_attn=False, train_unembed=False)
        (before, _), (after, _) = train(trainer, 0, 0)
        assert after < before


def test_a_batch_that_the_sdk_splits_comes_back_whole(user):
    data = batch(size=3) * 700
    whole, part = (user.trainer().forward_backward(each, "cross_entropy").result() for each in (data, data[:3]))
    assert whole.metrics["loss:sum"] == pytest.approx(700 * part.metrics["loss:sum"], 1e-4)
    assert [each["logprobs"].shape for each in whole.loss_fn_outputs] == [[6], [7], [8]] * 700


def test_requests_run_once_each_in_the_order_of_their_seq_id(user):
    expected, id = train(user.trainer(), 0, 1), user.trainer().model_id

    def submit(seq_id):
        if seq_id % 2:
            return user.post("forward_backward", encoded(id, seq_id, batch(seq_id // 2)))
        return user.post("optim_step", {"model_id": id, "seq_id": seq_id, "adam_params": ADAM.model_dump()})

    submitted = {seq_id: submit(seq_id) for seq_id in (3, 3, 2, 1, 2, 1, 4)}
    norms = [user.collect(each).json()["metrics"]["grad_norm"] for each in (submitted[2], submitted[4], submit(2))]
    assert norms == pytest.approx([expected[0][1], expected[1][1], expected[0][1]])


def test_a_gap_fails_what_waits_behind_it_and_nothing_later(user, monkeypatch):
    monkeypatch.setattr(futures, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(order, "GAP_SECONDS", 0.01)
    id = user.trainer().model_id
    chunk = user.post("forward_backward", encoded(id, 2, batch()))
    assert (user.collect(chunk).status_code, user.collect(chunk).json()) == (408, {"queue_state": "active"})
    monkeypatch.setattr(futures, "POLL_SECONDS", 30)
    steps = (user.post("optim_step", {"model_id": id, "seq_id": seq_id}) for seq_id in (3, 1, 4))
    assert "Request 1 of this model never arrived" in user.collect(next(steps)).json()["error"]
    assert "never arrived" in user.collect(chunk).json()["error"]
    assert "too late" in user.collect(next(steps)).json()["error"]
    assert user.collect(next(steps)).json() == {"metrics": {"grad_norm": 0}}


def test_a_bad_request_fails_by_name_and_leaves_the_model_usable(user):
    trainer, tokens, ones = user.trainer(), [5, 6, 7, 8], np.ones(3)
    good = datum(tokens, weights=ones)
    image = types.ModelInput(chunks=[types.ImageChunk(data=b"x", format="png", expected_tokens=3)])

    def run(each, name="cross_entropy", config=None):
        return trainer.forward_backward([good, each] if name == "cross_entropy" else [each], name, config)

    failures = {
        "image": run(types.Datum(model_input=image, loss_fn_inputs=good.loss_fn_inputs)),
        "ppo takes": run(good, "ppo"),
        "loss 'custom'": run(good, "custom"),
        "no setting 'beta'": run(good, config={"beta": 1}),
        "must be a number": run(good, config={"beta": "high"}),
        "must be at most": run(good, "ppo", bounds(1.3, 0.2)),
        "Datum 1 .* shapes": run(datum(tokens, weights=ones[:2])),
        "outside the vocabulary": run(datum([5, 6, 7, 999], weights=ones)),
        "limits.tokens": run(datum([5] * 601, weights=np.ones(600))),
        "dimuon": trainer.optim_step(types.DimuonParams(learning_rate=1)),
        "beta1": trainer.optim_step(types.AdamParams(beta1=1)),
        "age_encryption": trainer.save_weights_external("a", age_encryption_recipients=["age1x"]),
        "cannot name": trainer.save_state("../a"),
        "ttl_seconds": trainer.save_state("a", ttl_seconds=-1),
    }
    for words, future in failures.items():
        with pytest.raises(tinker.RequestFailedError, match=words):
            future.result()
    with pytest.raises(tinker.RequestFailedError, match="No update was made"):
        trainer.optim_step(types.AdamParams()).result()
    assert train(trainer, 0) == train(user.trainer(), 0)
    with pytest.raises(tinker.BadRequestError, match="dimuon"):
        user.trainer(optimizer=types.DimuonOptimizerConfig())
    with pytest.raises(tinker.BadRequestError, match="not 'other/model'"):
        user.create_lora_training_client("other/model").result()


def test_four_tenants_at_once_each_get_what_they_get_alone(served):
    def run(tenant):
        with User(served) as user:
            trainer, history = user.trainer(rank=tenant + 1, seed=tenant, train_mlp=tenant % 2 == 0), []
            for step in range(3):
                history += train(trainer, 10 * tenant + step)[0]
                sampler = trainer.save_weights_and_get_sampling_client().result()
                params = types.SamplingParams(max_tokens=6, seed=step)
                for each in sampler.sample(types.ModelInput.from_ints([5, 6]), 2, params).result().sequences:
                    history += each.tokens
            return history + trainer_logprobs(trainer)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, range(4)))
    assert together == [close_to(run(tenant)) for tenant in range(4)]
    assert len({history[-1] for history in together}) == 4


def test_the_grpo_example_trains_and_saves(user, monkeypatch, capsys):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/tinker_grpo.py"))["main"]
    assert [main.__globals__["f1"](answer, "Oslo") for answer in ("Oslo.", "It is Oslo", "Rome", "")] == [1, 0.5, 0, 0]
    monkeypatch.setitem(main.__globals__, "f1", lambda answer, city: len(answer) / 16)  # A random model names no city.
    monkeypatch.setitem(main.__globals__, "HELD_OUT", 4)
    monkeypatch.setenv("TINKER_API_KEY", user.key)
    main(user.served.url, 2)
    *_, last_step, after, saved = capsys.readouterr().out.splitlines()
    assert last_step.startswith("step 2: reward") and after.startswith("held-out exact match after")
    trained = user.create_sampling_client(saved.split()[1]).result()
    assert clients.sampler_logprobs(trained) != close_to(clients.sampler_logprobs(user.base_sampler()))
