"""GRPO from Treadle's parts: python examples/grpo.py DATA [MODEL] [STEPS]"""

import sys
from functools import partial
from itertools import islice
from statistics import fmean

import treadle


def main(data, model="HuggingFaceTB/SmolLM2-135M-Instruct", steps=20):
    model = treadle.load_model(model)
    sampler = treadle.NativeSampler(model)
    learner = treadle.LocalLearner(model, treadle.LoraConfig(rank=16))
    algorithm = treadle.Algorithm(treadle.AlgorithmConfig(advantage="grpo", loss="ppo"))

    environment = partial(treadle.SingleTurn, grader=treadle.Grader("f1"))
    params = treadle.SamplingParams(max_tokens=16)
    with treadle.Collector(environment, sampler, treadle.load_tasks(data), batch_size=8, params=params) as collector:
        for step, batch in enumerate(islice(collector, int(steps)), 1):
            rows = [row for row in algorithm.rows(batch) if algorithm.has_gradient(row)]
            learner.forward_backward(rows, algorithm.loss)
            learner.optim_step(treadle.AdamStep(lr=5e-4))
            collector.update_weights(learner.publish())
            print(f"step {step}: reward {fmean(t.reward for t in batch if t.reward is not None):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
