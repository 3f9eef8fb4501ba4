"""The native engine's throughput on a CPU, beside vLLM's.

    python benchmarks/against_vllm.py --python .venv-vllm/bin/python

SmolLM2-135M-Instruct in float32, with no adapter: 4 prompts of 90 tokens, 8 samples of each, 128 new tokens, prefill
included. Both go through the Sampler interface with log-probs, on every core, one after the other. Each round has new
prompts, and the best round after a warm-up counts. vLLM gets Intel's OpenMP if its environment has it.
"""

import argparse
import asyncio
import os
import time
from contextlib import closing
from pathlib import Path

from harness import measure, print_table, report

PROMPTS, PROMPT_TOKENS, GROUP = 4, 90, 8


def start(contender, options):
    from treadle.chat import Chat

    if contender == "native":
        import treadle

        return treadle.NativeSampler(treadle.load_model(options.model, device="cpu", dtype="float32"))
    from treadle.remote.vllm import VllmSampler
    from treadle.remote.vllm.config import VllmConfig

    os.environ |= {"OMP_NUM_THREADS": str(options.threads), "CUDA_VISIBLE_DEVICES": ""}
    if (openmp := Path(options.python).absolute().parents[1] / "lib" / "libiomp5.so").is_file():
        os.environ["LD_PRELOAD"] = str(openmp)
    flags = {"max_model_len": PROMPT_TOKENS + options.tokens, "enforce_eager": contender != "vllm-compiled"}
    config = VllmConfig(launch=True, python=options.python, options=flags)
    return VllmSampler(Chat(options.model), config, lora_rank=0, dtype="float32")


async def tokens_per_second(sampler, seed, tokens):
    import numpy as np

    from treadle import SamplingParams

    prompts = np.random.default_rng(seed).integers(3, sampler.chat.vocab_size, (PROMPTS, PROMPT_TOKENS)).tolist()
    params = SamplingParams(n=GROUP, max_tokens=tokens, stop_ids=(), seed=seed)
    began = time.perf_counter()
    groups = await asyncio.gather(*(sampler.sample(prompt, params) for prompt in prompts))
    return sum(len(sample.tokens) for group in groups for sample in group) / (time.perf_counter() - began)


def run(contender, options):
    import torch

    torch.set_num_threads(options.threads)
    with closing(start(contender, options)) as sampler:
        asyncio.run(tokens_per_second(sampler, 0, min(options.tokens, 8)))
        rounds = [asyncio.run(tokens_per_second(sampler, 1 + at, options.tokens)) for at in range(options.rounds)]
    report(contender=contender, rounds=rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True, help="the interpreter of vLLM's environment")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--compiled", action="store_true", help="also try vLLM with torch.compile")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        return run(options.contender, options)
    shared = [f"--{key}={getattr(options, key)}" for key in ("python", "model", "tokens", "rounds", "threads")]
    contenders = ["native", "vllm", *(["vllm-compiled"] if options.compiled else [])]
    speeds = {name: max(measure(__file__, f"--contender={name}", *shared)["rounds"]) for name in contenders}
    best = max(speed for name, speed in speeds.items() if name != "native")
    rows = [(name, f"{speed:.0f}", f"{speed / best:.2f}x") for name, speed in speeds.items()]
    return print_table(("Sampler", "Tokens/s", "Against vLLM's best"), rows)


if __name__ == "__main__":
    main()
