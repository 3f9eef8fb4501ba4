"""A run's updates, recomputed from its stored rollouts with transformers, PEFT and torch's AdamW.

The formulas are those of docs/algorithms.md. Nothing of Treadle's computes an expected value.
"""

import copy
import string
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial

import families
import peft
import pytest
import runs
import tiny
import tiny_environments
import torch

import treadle
from treadle.queue.records import read_records

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ENVIRONMENTS = tiny_environments.__file__
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True}
TEMPERATURE, EPOCHS, KL_COEF, ENTROPY_COEF, MAX_WEIGHT = 0.8, 2, 0.1, 0.01, 1.01
# With the usual eps, Adam would turn the rounding in a gradient near zero into a whole step.
ADAM = {"betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.1}
PEAK_RATE, MAX_NORM = 5e-3, 0.5
RATES = [PEAK_RATE / 2, PEAK_RATE, PEAK_RATE]
STOPS = list(string.punctuation)  # A turn that is cut off ends its episode.
SETTINGS = {
    "steps": len(RATES),
    "rollout": {"prompts": 2, "group_size": 3, "max_tokens": 12, "temperature": TEMPERATURE, "stop": STOPS},
    "optimizer": ADAM | {"lr": PEAK_RATE, "warmup": 2, "clip": MAX_NORM},
}
ALGORITHM = {"epochs": EPOCHS, "kl_coef": KL_COEF, "entropy_coef": ENTROPY_COEF}
GRPO = {"loss": "ppo", "reducer": "token_mean", "clip_low": 0.02, "clip_high": 0.03}
GSPO = {"loss": "gspo", "reducer": "sequence_mean", "clip_low": 0.01, "clip_high": 0.02}
CORRECTED = {"off_policy": "decoupled", "weight_high": MAX_WEIGHT}


def use_experts(chosen, router, inputs, output):
    """A hook on a router of transformers. The choice is replayed, and the gates come from the live logits."""
    logits = output[0]
    return logits, logits.gather(-1, chosen).softmax(-1), chosen


def score(model, trajectory, replay):
    """The log-prob and the entropy at each trained token."""
    tokens = torch.tensor(trajectory.tokens).long()
    with ExitStack() as hooks:
        if replay and trajectory.routes is not None:
            routes = torch.tensor(trajectory.routes).long()
            routers = [module for name, module in model.named_modules() if name.endswith("mlp.gate")]
            for router, chosen in zip(routers, routes.unbind(1), strict=True):
                hooks.enter_context(router.register_forward_hook(partial(use_experts, chosen)))
        logits = model(tokens[None, :-1]).logits[0]
    trained = torch.tensor(trajectory.mask[1:])
    distribution = torch.distributions.Categorical(logits=logits[trained] / TEMPERATURE)
    return distribution.log_prob(tokens[1:][trained]), distribution.entropy()


def group_advantages(batch):
    rewards = defaultdict(list)
    for trajectory in batch:
        rewards[trajectory.group].append(trajectory.reward)
    groups = [torch.tensor(rewards[trajectory.group], dtype=torch.float64) for trajectory in batch]
    return [float((t.reward - group.mean()) / (group.std() + 1e-6)) for t, group in zip(batch, groups, strict=True)]


def token_losses(algorithm, trajectory, advantage, logprobs, entropy, old, reference):
    log_ratio = logprobs - old
    if algorithm["loss"] == "gspo":
        # The paper's GSPO-token: the sequence's ratio, with each token's own gradient.
        log_ratio = log_ratio.mean().detach() + logprobs - logprobs.detach()
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - algorithm["clip_low"], 1 + algorithm["clip_high"])
    losses = torch.maximum(-advantage * ratio, -advantage * clipped)
    if algorithm.get("off_policy") == "decoupled":
        sampled = torch.tensor(trajectory.logprobs[trajectory.mask])
        losses = losses * (old - sampled).exp().clamp(max=MAX_WEIGHT)
    k3 = (reference - logprobs).exp() - 1 + logprobs - reference
    return losses + KL_COEF * k3 - ENTROPY_COEF * entropy


def recompute(model, batches, algorithm):
    """Trains `model` in place. Returns each step's mean loss and mean gradient norm."""
    start = copy.deepcopy(model)
    parameters = list(trainable(model).values())
    optimizer = torch.optim.AdamW(parameters, **ADAM)
    figures = []
    for batch, rate in zip(batches, RATES, strict=True):
        optimizer.param_groups[0]["lr"] = rate
        with torch.no_grad():
            old = [score(model, trajectory, replay=True)[0] for trajectory in batch]
            reference = [score(start, trajectory, replay=False)[0] for trajectory in batch]
        updates = []
        for _ in range(EPOCHS):
            losses = [
                token_losses(algorithm, trajectory, advantage, *score(model, trajectory, replay=True), *fixed)
                for trajectory, advantage, *fixed in zip(batch, group_advantages(batch), old, reference, strict=True)
            ]
            if algorithm["reducer"] == "token_mean":
                loss = torch.cat(losses).mean()
            else:
                loss = torch.stack([each.mean() for each in losses]).mean()
            optimizer.zero_grad()
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(parameters, MAX_NORM)
            optimizer.step()
            updates.append([loss.item(), norm.item()])
        figures.append(torch.tensor(updates).mean(0))
    return torch.stack(figures)


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def assert_updates_match(config, algorithm, model, tmp_path):
    """`model` is the policy that the run starts with. Returns the metrics of the run's steps."""
    run = treadle.train(config | SETTINGS | {"algorithm": ALGORITHM | algorithm}, quiet=True)
    steps = runs.steps(run)
    with closing(treadle.SqliteQueue(run.path / "queue.sqlite")) as queue:
        batches = [[record.trajectory for record in read_records(queue, line["step"])] for line in steps]
    expected = recompute(model, batches, algorithm)
    reported = torch.tensor([[line["train/loss"], line["train/grad_norm"]] for line in steps])
    torch.testing.assert_close(reported, expected, atol=2e-5, rtol=1e-3)

    export = treadle.export(run.path, tmp_path / "export", dtype="float32")
    if isinstance(model, peft.PeftModel):
        exported = peft.PeftModel.from_pretrained(families.oracle(config["model"]), export, is_trainable=True)
    else:
        exported = families.oracle(export)
    torch.testing.assert_close(trainable(exported), trainable(model), atol=PEAK_RATE / 100, rtol=0)

    # A clip that never binds would go untested.
    assert max(line["train/clip_fraction"] for line in steps) > 0
    assert max(line["train/grad_norm"] for line in steps) > MAX_NORM
    return steps


def with_adapter(config, tmp_path, **targets):
    """PEFT makes the adapter that both sides start from. Neither factor is zero, so both have a gradient at once."""
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=4, lora_alpha=8, init_lora_weights=False, **targets)
    model = peft.get_peft_model(families.oracle(config["model"]), lora)
    model.save_pretrained(tmp_path / "start")
    return config | {"lora": {"init": str(tmp_path / "start")}}, model


@pytest.fixture(scope="module")
def moe_folder(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", pad_token_id=None, **EXPERTS)


def test_an_adapter_over_two_turns_in_small_recomputed_passes(run_config, tmp_path):
    config, model = with_adapter(run_config, tmp_path, target_modules="all-linear")
    config["environment"] = {"use": f"{ENVIRONMENTS}:Letters", "options": {"turns": 2}}
    config["learner"] = {"token_budget": 64, "recompute": True}
    steps = assert_updates_match(config, GRPO, model, tmp_path)
    assert max(line["episodes/turns"] for line in steps) > 1


@pytest.mark.parametrize("trained", ["adapter", "all weights"])
def test_experts_with_the_routes_of_a_bfloat16_sampler(run_config, moe_folder, trained, tmp_path):
    config = run_config | {"model": moe_folder, "engine": {"dtype": "bfloat16"}}
    if trained == "adapter":
        stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        config, model = with_adapter(config, tmp_path, target_modules=["q_proj", "o_proj"], target_parameters=stacks)
    else:
        config["lora"] = {"rank": 0}
        model = families.oracle(moe_folder)
    steps = assert_updates_match(config, GSPO | CORRECTED, model, tmp_path)
    assert max(line["moe/would_differ"] for line in steps) > 0
    assert max(line["train/weight_bounded"] for line in steps) > 0
