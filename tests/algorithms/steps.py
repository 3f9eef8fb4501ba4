"""Helpers that run an algorithm on small, explicit batches."""

import numpy as np
import tiny
import torch

import treadle
from treadle import Algorithm, AlgorithmConfig, LearnerConfig, Scores


def algorithm(**keys):
    return Algorithm(AlgorithmConfig(**keys), max_tokens=10)


def group(name, *rewards):
    return [tiny.trajectory(name, episode, reward) for episode, reward in enumerate(rewards)]


def scores(logprobs, row=None, entropy=None, values=None, **inputs):
    """Unless told otherwise, one row whose tokens have weight 1, advantage 1 and a sampler's log-prob of 0."""

    def tensor(numbers):
        return torch.tensor(np.broadcast_to(numbers, len(logprobs)), dtype=torch.float64)

    row = torch.tensor(row or [0] * len(logprobs))
    inputs = {"weights": 1, "advantages": 1, "sampler_logprobs": 0} | inputs
    return Scores(
        logprobs=tensor(logprobs).requires_grad_(),
        entropy=tensor(entropy or 0).requires_grad_(),
        values=tensor(values or 0).requires_grad_(),
        inputs={name: tensor(numbers) for name, numbers in inputs.items()},
        row=row,
        rows=int(row.max()) + 1,
    )


def learner(model, budget=None, value_head=False):
    made = treadle.LocalLearner(model, config=LearnerConfig(token_budget=budget), value_head=value_head)
    return tiny.disturb(made)


def weights(learner):
    return torch.cat([tensor.flatten() for tensor in learner.publish().tensors.values()])


def descend(learner, rate=1.0):
    learner.optim_step(treadle.AdamStep(lr=1e6 * rate, betas=(0, 0), eps=1e6, clip=0))


def gradient(model, algorithm, trajectories, budget=None, rate=1.0):
    """Of a whole step. With several updates, it is the sum of theirs under plain gradient descent."""
    trained = learner(model, budget, algorithm.needs_value_head)
    before = weights(trained)
    for rows in algorithm.plan(trained, trajectories):
        trained.forward_backward(rows, algorithm.loss)
        descend(trained, rate)
    return (before - weights(trained)) / rate


def random_batch(seed):
    """Groups of uneven size and length, with gaps in the masks, a flat group and a failure."""
    random, batch = np.random.default_rng(seed), [treadle.Trajectory.failed("g0", 9, "error", "It broke.")]
    for number in range(3):
        prompt = random.integers(3, tiny.VOCAB, 4).tolist()
        for episode in range(random.integers(2, 5)):
            answer = random.integers(3, tiny.VOCAB, random.integers(2, 10)).tolist()
            trajectory = tiny.trajectory(f"g{number}", episode, random.random() if number else 0.5, prompt, answer)
            trajectory.mask[5:-1] &= random.random(len(answer) - 2) < 0.8
            trajectory.logprobs[4:] = random.normal(-6, 0.5, len(answer))
            batch.append(trajectory)
    return batch
