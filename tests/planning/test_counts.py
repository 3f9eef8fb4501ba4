"""Whole steps at real models' sizes on the meta device: what they launch, wait for and hold, beside the plan."""

from dataclasses import dataclass

import counting
import model_shapes
import numpy as np
import pytest
import torch
from tiers import slow_but

from treadle import AdamStep, Row, SamplingParams
from treadle.config.loading import load_config
from treadle.engine.core import Engine
from treadle.engine.request import Request
from treadle.inputs.loading import load_inputs
from treadle.learner.planned import PlannedLearner
from treadle.ops import trial
from treadle.planning.applying import planned_setup
from treadle.planning.job import Job, Place
from treadle.planning.plan import make_plan
from treadle.run.assembly import make_algorithm
from treadle.runtime.cards import CARDS
from treadle.runtime.device import choose_dtype, on_device_thread
from treadle.workers.setup import Setup

JOBS = {
    "0.5B, all weights": ("qwen2.5-0.5b", "H100", 128, {"lora.rank": 0, "rollout.prompts": 4}),
    "0.5B on a T4": ("qwen2.5-0.5b", "T4", 128, {"rollout.max_tokens": 1024, "rollout.prompts": 1}),
    "8B, 16k answers": ("qwen3-8b", "A100-80", 384, {"rollout.max_tokens": 16000, "rollout.group_size": 2}),
    "8B, 5k prompts in 24 GB": ("qwen3-8b", "RTX4090", 5000, {"rollout.max_tokens": 1000, "rollout.group_size": 2}),
    "30B with experts": ("qwen3-30b-a3b", "H100", 512, {"rollout.max_tokens": 2048, "rollout.group_size": 4}),
    "9B with delta layers": ("qwen3.5-9b", "H100", 512, {"rollout.max_tokens": 1024, "rollout.prompts": 2}),
}


@dataclass
class Step:
    plan: object
    count: counting.Count
    sampling: list
    sampling_peak: int
    training: list
    training_peak: int
    computed: int
    trial_variants: set


@pytest.fixture(scope="module", params=slow_but(JOBS, "0.5B on a T4"))
def step(request, tmp_path_factory):
    shape, card, prompt, settings = JOBS[request.param]
    folder = tmp_path_factory.mktemp("shape")
    model_shapes.write_shape(folder, shape)
    data = {"train": model_shapes.write_prompts(folder, prompt, count=8)}
    config = load_config({"model": str(folder), "reward": "exact", "data": data}, {"rollout.prompts": 1, **settings})
    with load_inputs(config) as inputs:
        plan = make_plan(Job.of(config, inputs), Place.on(CARDS[card]))
        prompts = [inputs.chat.encode(task.prompt) for task in inputs.tasks[: config.rollout.prompts]]
    return count_step(plan, prompts)


@on_device_thread
def count_step(plan, prompts):
    config, chat, card = plan.job.config, plan.job.chat, plan.place.card
    setup, dtype = planned_setup(Setup.of(config, config.lora.rank), plan), choose_dtype("auto", card)
    params = SamplingParams(n=config.group_size, max_tokens=config.rollout.max_tokens, stop_ids=(), seed=0)
    with counting.counting() as count:
        model = counting.meta_model(chat, card, dtype)
        planned = {"limits": setup.pass_limits, "in_place": setup.in_place}
        learner = PlannedLearner(model, config.lora, config.learner, seed=0, value_head=False, **planned)
        engine = Engine(model, setup.engine, sleep_mode=True)
        learner.optim_step(AdamStep())  # Adam's moments come with the first update.
        engine.update_weights(learner.publish())
        with count.phase() as sampling:
            for prompt in prompts:
                engine.add(Request(prompt, params, chat))
            while engine.busy:
                engine.step()
            engine.release_memory()
        sampling_peak = count.peak
        with count.phase() as training:
            result = learner.forward_backward(longest_rows(plan, prompts), make_algorithm(config).loss)
        count.events = []
        learner.optim_step(AdamStep())
        learner.forward_backward(fullest_pass(plan), make_algorithm(config).loss)
    with counting.counting() as tried:
        for operator, choice in model.decoder.ops.choices.items():
            for case in trial.cases(operator, model.decoder.arch.sizes, counting.META):
                inputs = [torch.empty(s, dtype=dtype, device="meta", requires_grad=case.trains) for s in case.shapes]
                with torch.set_grad_enabled(case.trains):
                    out = case.call(choice.ops, *inputs)
                if case.trains:
                    out.sum().backward()
    return Step(plan, count, sampling, sampling_peak, training, count.peak, result.computed_tokens, tried.variants)


def row(prompt, answer, seed):
    tokens = np.concatenate([prompt, [100 + seed], np.full(answer - 1, 100)])
    inputs = dict.fromkeys(("advantages", "sampler_logprobs", "weights"), np.ones(len(tokens)))
    return Row(tokens=tokens, mask=np.arange(len(tokens)) >= len(prompt), inputs=inputs)


def longest_rows(plan, prompts):
    job = plan.job
    return [row(prompt, job.row - job.prompt, seed) for prompt in prompts for seed in range(job.config.group_size)]


def fullest_pass(plan):
    """Shorter rows may fill a pass to its budget, or to the most that is not recomputed."""
    limits = plan.processes[0].limits
    tokens = min(limits.kept, max(limits.tokens, plan.job.row))
    count = -(-tokens // plan.job.row)
    passes = 1 if plan.job.shape.adapter else 2  # The first makes the gradients that the second finds.
    return [row([2 + index], tokens // count, 0) for index in range(count * passes)]


def test_the_plan_is_within_a_tenth_of_the_count(step):
    (process,) = step.plan.processes
    counted, lasting = max(step.sampling_peak, step.training_peak), sum(process.lasting.values())
    assert step.plan.fits and counted <= step.plan.place.card.memory * 0.95
    assert process.peak == pytest.approx(counted, rel=0.1)
    # The weights would hide an error in the parts that the plan decides.
    assert process.gradients + process.activations == pytest.approx(step.training_peak - lasting, rel=0.1)
    assert lasting + process.cache + process.sampling == pytest.approx(step.sampling_peak, rel=0.1)


def test_each_prompt_is_computed_once(step):
    job, rollout = step.plan.job, step.plan.job.config.rollout
    assert step.computed == rollout.prompts * (job.prompt + rollout.group_size * (rollout.max_tokens - 1))


def test_a_decoding_step_never_waits_and_launches_little(step):
    arch = step.plan.job.shape.arch
    by_layer = 37 if arch.experts else 13 + 4 * bool(arch.family.qk_norm) + 8 * bool(step.plan.job.shape.adapter)
    by_layer += 28 * bool(arch.delta)
    assert step.count.graphs
    for events in step.count.graphs:
        assert "wait" not in events and len(events) <= by_layer * arch.layers + 50


def test_sampling_waits_only_at_the_end_of_a_step_or_a_multi_step_run(step):
    launches = [len(run) for run in "".join(event[0] for event in step.sampling).split("w") if run]
    assert np.median(launches) >= 32
    assert len(launches) <= step.plan.job.config.rollout.max_tokens / 32 + 16


def test_training_waits_only_after_its_last_pass(step):
    assert step.training[step.training.index("wait") :].count("launch") < 10


def test_the_trial_at_the_start_covers_every_variant_that_a_step_launches(step):
    assert len(step.count.variants) >= 10 and step.count.variants - step.trial_variants == set()
