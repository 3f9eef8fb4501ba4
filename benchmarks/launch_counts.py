"""Counts an H100's launches in a step of decoding and of training, with LoRA and with all weights. It needs no card.

python benchmarks/launch_counts.py [--shape qwen2.5-0.5b] [--prompts 32]

To count another version, put its `src` first on PYTHONPATH.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import model_shapes
import numpy as np
import torch

from treadle import LearnerConfig, LocalLearner, LoraConfig, Row, SamplingParams
from treadle.config.loading import load_config
from treadle.engine.config import EngineConfig
from treadle.engine.core import Engine
from treadle.engine.request import Request
from treadle.inputs.loading import load_inputs
from treadle.runtime.cards import CARDS
from treadle.runtime.device import on_device_thread

sys.path.append(str(Path(__file__).parents[1] / "tests"))
os.environ["TRITON_INTERPRET"] = "1"  # The tests' helpers ask for it. No kernel runs.
import counting

PROMPT, ANSWER, GROUP, BUDGET = 128, 256, 8, 8192


def row(prompt, answer):
    tokens = np.repeat([2 + prompt, 100 + answer], [PROMPT, ANSWER])
    return Row(tokens=tokens, mask=np.arange(len(tokens)) >= PROMPT)


@on_device_thread
def launches(chat, rank, prompts):
    """Those in the graph of one decoding step, and those of a training step's passes."""
    rows = [row(prompt, answer) for prompt in range(prompts) for answer in range(GROUP)]
    with counting.counting() as count:
        model = counting.meta_model(chat, CARDS["H100"], torch.bfloat16)
        learner = LocalLearner(model, LoraConfig(rank=rank), LearnerConfig(token_budget=BUDGET, recompute=False))
        engine = Engine(model, EngineConfig(cache_mb=1024))
        engine.update_weights(learner.publish())
        engine.add(Request([2] * PROMPT, SamplingParams(n=GROUP, max_tokens=4, stop_ids=(), seed=0), chat))
        while engine.busy:
            engine.step()
        with count.phase() as training:
            learner.forward_backward(rows, lambda scores: (scores.logprobs.sum(), {}))
    return count.graphs[-1].count("launch"), training.count("launch")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", default="qwen2.5-0.5b", choices=model_shapes.SHAPES)
    parser.add_argument("--prompts", type=int, default=32)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model_shapes.write_shape(folder, options.shape)
        data = {"train": model_shapes.write_prompts(folder, PROMPT)}
        with load_inputs(load_config({"model": folder, "reward": "exact", "data": data}, {})) as inputs:
            for name, rank in (("LoRA", 16), ("all weights", 0)):
                decoding, training = launches(inputs.chat, rank, options.prompts)
                print(f"{options.shape}, {name}: {decoding} launches to decode, {training} to train", flush=True)


if __name__ == "__main__":
    main()
