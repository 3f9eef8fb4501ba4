"""The GPU workloads of step.py. All weights are random, so nothing is downloaded.

Beside TRL: Qwen2.5-0.5B's shape in bfloat16, all weights trained, 32 prompts of 128 tokens x 8 samples, 256 new tokens,
a random reward, one update a step. gpu_large.py has the steps of larger models.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from harness import measure, print_table, report
from model_shapes import write_prompts, write_shape

LAUNCHED = time.time()
GROUP, PROMPT_TOKENS, STEPS = 8, 128, 4


def write_model(folder, shape):
    import torch
    import transformers

    config = write_shape(folder, shape)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    prompts = [row["prompt"] for row in read_prompts(write_prompts(folder, PROMPT_TOKENS))]
    lengths = set(map(len, transformers.AutoTokenizer.from_pretrained(folder)(prompts).input_ids))
    if lengths != {PROMPT_TOKENS}:
        sys.exit(f"The prompts have {sorted(lengths)} tokens, where the workload has {PROMPT_TOKENS}.")
    report()


def read_prompts(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def peak(steps=()):
    """A run of Treadle's starts torch's count afresh at each of its `steps`."""
    import torch

    if not torch.cuda.is_available():
        return {}
    return {"peak_gib": max([torch.cuda.max_memory_allocated() / 2**30, *(step["memory/peak_gib"] for step in steps)])}


def train(folder, reward, prompts, new_tokens, steps, lr, profile=False):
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
        config["data"] = {"train": write_prompts(folder, PROMPT_TOKENS)}
        lines = treadle.train(config, quiet=True).metrics
        last_step_ended, memory = Path(out, "metrics.jsonl").stat().st_mtime, peak(lines)
        device = json.loads(Path(out, "device.json").read_text())
        if profile:  # In a run of its own, since the profiler slows a step.
            treadle.train(config, {"out": f"{out}/profiled", "steps": 3}, quiet=True, profile=True)
    seconds = [line["time/step"] for line in lines]
    keys = "time/rollout", "gap/mean_abs", "reward/mean", "engine/in_graphs"
    columns = {"device": device} | {key: [line[key] for line in lines] for key in keys}
    report(seconds=seconds, to_first_step=last_step_ended - LAUNCHED - sum(seconds[1:]), **columns, **memory)


def run_treadle(folder, prompts, new_tokens):
    train(folder, lambda completion, answer: random.random(), int(prompts), int(new_tokens), STEPS, 1e-6, profile=True)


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
            train_dataset=Dataset.from_list(read_prompts(write_prompts(folder, PROMPT_TOKENS))),
            reward_funcs=lambda completions, **_: [random.random() for _ in completions],
            callbacks=[Stopwatch()],
        ).train()
    seconds = [end - start for start, end in zip(stamps[::2], stamps[1::2], strict=True)]
    report(seconds=seconds, to_first_step=stamps[1] - LAUNCHED, **peak())


def on_model(shape, *jobs):
    with tempfile.TemporaryDirectory() as folder:
        measure(__file__, "write_model", folder, shape)
        return [measure(__file__, name, folder, *arguments) for name, *arguments in jobs]


def workload(rehearse):
    """The model's shape, the prompts in a step and the tokens of an answer."""
    return ("toy", 4, 8) if rehearse else ("qwen2.5-0.5b", 32, 256)


def print_comparison(ours, theirs):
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


def compare(options):
    import torch

    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("torch sees no GPU. --rehearse tries the script with tiny shapes.")
    shape, *size = workload(options.rehearse)
    ours, theirs = on_model(shape, ("run_treadle", *size), ("run_trl", *size))
    print_comparison(ours, theirs)
    (toy,) = on_model("toy", ("learn_toy_task",))
    print(f"\nThe largest gap/mean_abs is {max(ours['gap/mean_abs']):.2g}.")
    print(f"The toy task's reward goes from {toy['reward/mean'][0]:.2f} to {toy['reward/mean'][-1]:.2f}.")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
