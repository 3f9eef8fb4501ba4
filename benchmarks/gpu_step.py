"""The GPU workloads of step.py. All weights are random, so nothing is downloaded.

Beside TRL: Qwen2.5-0.5B's shape in bfloat16, all weights trained, 32 prompts of 128 tokens x 8 samples, 256 new tokens,
a random reward, one update a step. Long answers: Qwen3-8B's shape with LoRA, 16 x 8 samples of 64 to 2,048 tokens.
"""

import asyncio
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from string import ascii_letters

from harness import measure, print_table, report

LAUNCHED = time.time()
GROUP, PROMPT_TOKENS, STEPS = 8, 128, 4
SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "qwen2.5-0.5b": ("qwen2", (151936, 896, 4864, 24, 14, 2), {"tie_word_embeddings": True}),
    "qwen3-8b": ("qwen3", (151936, 4096, 12288, 36, 32, 8), {"head_dim": 128}),
    "qwen3-30b-a3b": (
        "qwen3_moe",
        (151936, 2048, 6144, 48, 32, 4),
        {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
    "toy": ("qwen2", (512, 64, 128, 2, 4, 2), {}),
}


def write_model(folder, shape):
    import torch
    import transformers

    family, sizes, more = SHAPES[shape]
    # transformers loads any Qwen2's tokenizer as byte-level BPE, where Ġ is a space. Unmerged, a letter is a token.
    vocab = ["<pad>", "<end>", *ascii_letters]
    vocab += [f"Ġ{index}" for index in range(len(vocab), sizes[0])]
    special = {"pad_token": "<pad>", "eos_token": "<end>", "unk_token": "<pad>", "padding_side": "left"}
    transformers.Qwen2Tokenizer({word: at for at, word in enumerate(vocab)}, [], **special).save_pretrained(folder)
    ids = {"eos_token_id": 1, "pad_token_id": 0, "bos_token_id": None}
    config = transformers.AutoConfig.for_model(family, **dict(zip(SIZES, sizes, strict=True)), **more, **ids)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    generator = random.Random(0)
    prompts = ["".join(generator.choices(ascii_letters, k=PROMPT_TOKENS)) for _ in range(256)]
    lengths = set(map(len, transformers.AutoTokenizer.from_pretrained(folder)(prompts).input_ids))
    if lengths != {PROMPT_TOKENS}:
        sys.exit(f"The prompts have {sorted(lengths)} tokens, where the workload has {PROMPT_TOKENS}.")
    Path(folder, "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))
    report()


def peak():
    import torch

    return {"peak_gib": torch.cuda.max_memory_allocated() / 2**30} if torch.cuda.is_available() else {}


def train(folder, reward, prompts, new_tokens, steps, lr):
    import treadle

    with tempfile.TemporaryDirectory() as out:
        config = {
            "model": folder,
            "out": out,
            "steps": steps,
            "reward": reward,
            "lora": {"rank": 0},
            "optimizer": {"lr": lr},
        }
        config["rollout"] = {"prompts": prompts, "group_size": GROUP, "max_tokens": new_tokens}
        lines = treadle.train(config | {"data": {"train": f"{folder}/prompts.jsonl"}}, quiet=True).metrics
        last_step_ended = Path(out, "metrics.jsonl").stat().st_mtime
    seconds = [line["time/step"] for line in lines]
    columns = {key: [line[key] for line in lines] for key in ("time/rollout", "gap/mean_abs", "reward/mean")}
    report(seconds=seconds, to_first_step=last_step_ended - LAUNCHED - sum(seconds[1:]), **columns, **peak())


def run_treadle(folder, prompts, new_tokens):
    train(folder, lambda completion, answer: random.random(), int(prompts), int(new_tokens), STEPS, 1e-6)


def learn_toy_task(folder):
    def even_words(completion, answer):
        return sum(word[-1] in "02468" for word in completion.split()) / 16

    train(folder, even_words, 8, 16, 30, 3e-3)


def run_trl(folder, prompts, new_tokens):
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    stamps, on_gpu = [], torch.cuda.is_available()

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_, **__):
            if on_gpu:
                torch.cuda.synchronize()
            stamps.append(time.time())

        on_step_end = on_step_begin

    with tempfile.TemporaryDirectory() as out:
        sizes = {"per_device_train_batch_size": int(prompts) * GROUP // 4, "gradient_accumulation_steps": 4}
        sizes |= {"num_generations": GROUP, "max_completion_length": int(new_tokens), "max_steps": STEPS}
        precision = {"bf16": on_gpu, "use_cpu": not on_gpu, "model_init_kwargs": {"dtype": torch.bfloat16}}
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
        GRPOTrainer(
            folder,
            args=GRPOConfig(out, gradient_checkpointing=False, **sizes, **precision, **quiet),
            train_dataset=Dataset.from_list([*map(json.loads, Path(folder, "prompts.jsonl").read_text().splitlines())]),
            reward_funcs=lambda completions, **_: [random.random() for _ in completions],
            callbacks=[Stopwatch()],
        ).train()
    seconds = [end - start for start, end in zip(stamps[::2], stamps[1::2], strict=True)]
    report(seconds=seconds, to_first_step=stamps[1] - LAUNCHED, **peak())


def run_long_answers(folder, longest):
    """A loop of its own, since random weights never stop: each answer's length is drawn beforehand."""
    import numpy as np
    import torch

    import treadle

    model, generator = treadle.load_model(folder), np.random.default_rng(0)
    learner, sampler = treadle.LocalLearner(model), treadle.NativeSampler(model, lends=True)
    prompts = [model.chat.encode(task.prompt) for task in treadle.load_tasks(f"{folder}/prompts.jsonl@[0:16]")] * GROUP

    async def sample(lengths):
        asks = (treadle.SamplingParams(max_tokens=int(length), stop_ids=()) for length in lengths)
        return [one for (one,) in await asyncio.gather(*map(sampler.sample, prompts, asks))]

    for _ in range(2):
        sampler.update_weights(learner.publish())
        lengths, began = generator.integers(int(longest) // 32, int(longest) + 1, len(prompts)), time.perf_counter()
        samples = asyncio.run(sample(lengths))
        sampler.release_memory()
        sampled = time.perf_counter()
        tokens = [np.array(prompt + one.tokens) for prompt, one in zip(prompts, samples, strict=True)]
        rows = [
            treadle.Row(tokens=own, mask=np.arange(len(own)) >= PROMPT_TOKENS, routes=one.routes)
            for own, one in zip(tokens, samples, strict=True)
        ]
        result = learner.forward_backward(rows, lambda scores: (scores.logprobs.mean(), {}))
        learner.optim_step(treadle.AdamStep(lr=1e-6))
        ended = time.perf_counter()

    # Each step of decoding must read every weight but the embedding, and each live sequence's keys and values.
    decoder, arch = model.decoder, model.decoder.arch
    weights = sum(p.nbytes for p in decoder.parameters()) - (0 if arch.tied else decoder.embedding.nbytes)
    token_bytes = 2 * arch.layers * arch.kv_heads * arch.head_width * decoder.dtype.itemsize
    read = lengths.max() * weights + token_bytes * (lengths * (PROMPT_TOKENS + lengths / 2)).sum()
    block = torch.ones(2**28, device=decoder.device)
    block.sum().item()
    timer = time.perf_counter()
    sum(block.sum() for _ in range(20)).item()
    bandwidth = 20 * block.nbytes / (time.perf_counter() - timer)
    gaps = [scored[PROMPT_TOKENS:] - one.logprobs for scored, one in zip(result.logprobs, samples, strict=True)]
    figures = {
        "rollout": sampled - began,
        "step": ended - began,
        "floor": read / bandwidth,
        "tokens": int(lengths.sum()),
    }
    report(gap=float(abs(np.concatenate(gaps)).mean()), **figures, **peak())


def on_model(shape, *jobs):
    with tempfile.TemporaryDirectory() as folder:
        measure(__file__, "write_model", folder, shape)
        return [measure(__file__, name, folder, *arguments) for name, *arguments in jobs]


def compare(options):
    import torch

    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("torch sees no GPU. --rehearse tries the script with tiny shapes.")
    shape, size = ("toy", (4, 8)) if options.rehearse else ("qwen2.5-0.5b", (32, 256))
    ours, theirs = on_model(shape, ("run_treadle", *size), ("run_trl", *size))
    print_table(
        ["", "Launch to first step", "Steady step", "Speed-up", "Peak memory", "Share of TRL's"],
        [
            [
                name,
                f"{result['to_first_step']:.0f} s",
                f"{fmean(result['seconds'][1:]):.2f} s",
                f"{fmean(theirs['seconds'][1:]) / fmean(result['seconds'][1:]):.1f}x",
                f"{result['peak_gib']:.1f} GiB",
                f"{result['peak_gib'] / theirs['peak_gib']:.0%}",
            ]
            for name, result in (("TRL", theirs), ("Treadle", ours))
        ],
    )
    (toy,) = on_model("toy", ("learn_toy_task",))
    print(f"\nThe largest gap/mean_abs is {max(ours['gap/mean_abs']):.2g}.")
    print(f"The toy task's reward goes from {toy['reward/mean'][0]:.2f} to {toy['reward/mean'][-1]:.2f}.\n", flush=True)
    shape, longest = ("toy", 64) if options.rehearse else (options.long, 2048)
    (long,) = on_model(shape, ("run_long_answers", longest))
    rates = [f"{long['tokens'] / long[key]:.0f}" for key in ("rollout", "floor")]
    print_table(
        ["", "Step", "Sampled tokens/s", "At the memory-bandwidth floor", "Peak memory", "Gap"],
        [[shape, f"{long['step']:.1f} s", *rates, f"{long['peak_gib']:.1f} GiB", f"{long['gap']:.2g}"]],
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
