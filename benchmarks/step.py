"""Times a whole RL step beside TRL's, on one workload and in one run. Use an idle machine.

    python benchmarks/step.py cpu [--data train.jsonl]
    python benchmarks/step.py release [--data train.jsonl] [--release COMMIT]
    python benchmarks/step.py families [--data train.jsonl]
    python benchmarks/step.py exact [--data train.jsonl]
    python benchmarks/step.py scaling [--data train.jsonl]
    python benchmarks/step.py gpu

The CPU workload: SmolLM2-135M-Instruct in float32, LoRA of rank 16 on every linear layer, GSM8K's training set in
file order, 4 prompts x 8 samples, 128 new tokens, temperature 1, no KL, one update a step. gpu_step.py has the GPU's.
"""

import argparse
import random
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import fmean

import gpu_step
from harness import measure, print_table, report

LAUNCHED = time.perf_counter()
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP, NEW_TOKENS, RANK, LR = 8, 128, 16, 1e-4


QWEN_3_5 = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 24, "tie_word_embeddings": True}
QWEN_3_5 |= {"num_attention_heads": 4, "num_key_value_heads": 1, "linear_num_key_heads": 5, "linear_num_value_heads": 5}


def write_qwen_3_5(folder):
    """Random weights in bfloat16, as published ones are, with Qwen3.5's own head widths and SmolLM2's tokenizer."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3_5TextConfig(**QWEN_3_5, **ids))
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    print(f"A random Qwen3.5 of {model.num_parameters() / 1e6:.0f}M parameters.")


def every_linear_layer(model):
    from transformers import AutoConfig

    return ["attention", "mlp", *["delta_out"] * hasattr(AutoConfig.from_pretrained(model), "linear_key_head_dim")]


def run_treadle(options):
    import treadle

    rewards = random.Random(0)
    with tempfile.TemporaryDirectory() as out:
        run = treadle.train(
            {
                "model": options.model,
                "out": out,
                "steps": options.steps,
                "device": "cpu",
                "dtype": options.dtype,
                "deterministic": options.deterministic,
                "reward": "math" if options.reward == "math" else lambda completion, answer: rewards.random(),
                "data": {"train": f"{options.data}@[0:{options.steps * options.prompts}]", "shuffle": False},
                "rollout": {"prompts": options.prompts, "group_size": GROUP, "max_tokens": NEW_TOKENS},
                "lora": {"rank": RANK, "targets": every_linear_layer(options.model)},
                "optimizer": {"lr": LR},
                "engine": {"cache_mb": options.cache_mb},
            },
            quiet=True,
        )
    keys = "time/rollout", "tokens/sampled", "train/rows", "gap/mean_abs"
    columns = {key: [line[key] for line in run.metrics] for key in keys}
    seconds = [line["time/step"] for line in run.metrics]
    report(seconds=seconds, start_up=time.perf_counter() - LAUNCHED - sum(seconds), **columns)


def run_trl(options):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from treadle.data import load_tasks

    stamps = []

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_, **__):
            stamps.append(time.perf_counter())

        on_step_end = on_step_begin

    tasks = load_tasks(f"{options.data}@[0:{options.steps * options.prompts}]")
    with tempfile.TemporaryDirectory() as out:
        settings = GRPOConfig(
            out,
            max_steps=options.steps,
            num_generations=GROUP,
            per_device_train_batch_size=GROUP,
            gradient_accumulation_steps=options.prompts,
            max_completion_length=NEW_TOKENS,
            learning_rate=LR,
            shuffle_dataset=False,
            use_cpu=True,
            bf16=False,  # Autocast and checkpointing, which are TRL's defaults, are both slower on a CPU.
            gradient_checkpointing=False,
            model_init_kwargs={"dtype": getattr(torch, options.dtype)},
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
        )
        GRPOTrainer(
            options.model,
            args=settings,
            train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": t.prompt}]} for t in tasks]),
            reward_funcs=lambda completions, **_: [random.random() for _ in completions],
            peft_config=LoraConfig(r=RANK, target_modules="all-linear"),
            callbacks=[Stopwatch()],
        ).train()
    seconds = [end - start for start, end in zip(stamps[::2], stamps[1::2], strict=True)]
    report(seconds=seconds, start_up=time.perf_counter() - LAUNCHED - sum(seconds))


def compare_cpu(options):
    common = "--data", options.data, "--steps", options.steps
    results = {
        "Treadle, random reward": measure(__file__, "treadle", *common),
        "TRL": measure(__file__, "trl", *common),  # It computes every row, so the reward cannot change its time.
        "Treadle, `math`": measure(__file__, "treadle", *common, "--reward", "math"),
    }
    steady = {name: fmean(result["seconds"][1:]) for name, result in results.items()}
    print_table(
        ["", "Start-up", "First step", "Steady step", "Speed-up", "Peak memory", "Share of TRL's"],
        [
            [
                name,
                f"{result['start_up']:.0f} s",
                f"{result['seconds'][0]:.1f} s",
                f"{steady[name]:.1f} s",
                f"{steady['TRL'] / steady[name]:.1f}x",
                f"{result['peak_gib']:.2f} GiB",
                f"{result['peak_gib'] / results['TRL']['peak_gib']:.0%}",
            ]
            for name, result in results.items()
        ],
    )


def compare_release(options):
    """Beside an earlier commit and TRL. Where `fastest` means bfloat16, this commit and TRL run in that too."""
    from treadle.runtime.device import choose_dtype, dtype_name

    common = "--data", options.data, "--steps", options.steps
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", options.release, "src"], cwd=Path(__file__).parents[1])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        results = {options.release: measure(__file__, "treadle", *common, PYTHONPATH=f"{folder}/src")}
    for dtype in dict.fromkeys(["float32", dtype_name(choose_dtype("fastest", None))]):
        for side in ("treadle", "trl"):
            results[f"{side}, {dtype}"] = measure(__file__, side, *common, "--dtype", dtype)
    steady = {name: fmean(result["seconds"][1:]) for name, result in results.items()}
    print_table(
        ["", "Steady step", "Speed-up", "Peak memory", "Largest `gap/mean_abs`"],
        [
            [
                name,
                f"{steady[name]:.1f} s",
                f"{steady[options.release] / steady[name]:.2f}x",
                f"{result['peak_gib']:.2f} GiB",
                f"{max(result['gap/mean_abs']):.1g}" if "gap/mean_abs" in result else "",
            ]
            for name, result in results.items()
        ],
    )


def compare_families(options):
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        write_qwen_3_5(folder)
        for name, model in (("granite-4.0-350m", "ibm-granite/granite-4.0-350m"), ("A random Qwen3.5", folder)):
            common = "--data", options.data, "--steps", options.steps, "--model", model
            ours, theirs = (measure(__file__, side, *common) for side in ("treadle", "trl"))
            quick, slow = (fmean(result["seconds"][1:]) for result in (ours, theirs))
            memory, gap = ours["peak_gib"] / theirs["peak_gib"], max(ours["gap/mean_abs"])
            rows.append(
                [name, f"{quick:.1f} s", f"{slow:.1f} s", f"{slow / quick:.1f}x", f"{memory:.0%}", f"{gap:.1g}"]
            )
    print_table(["", "Steady step", "TRL's", "Speed-up", "Share of TRL's memory", "Largest `gap/mean_abs`"], rows)


def compare_exact(options):
    common = "--data", options.data, "--steps", options.steps
    results = {
        "Default": measure(__file__, "treadle", *common),
        "Bit-exact": measure(__file__, "treadle", *common, "--deterministic"),
    }
    steady = {name: fmean(result["seconds"][1:]) for name, result in results.items()}
    print_table(
        ["", "Steady step", "Cost", "Peak memory", "Largest `gap/mean_abs`"],
        [
            [
                name,
                f"{steady[name]:.1f} s",
                f"{steady[name] / steady['Default']:.2f}x",
                f"{r['peak_gib']:.2f} GiB",
                f"{max(r['gap/mean_abs']):.1g}",
            ]
            for name, r in results.items()
        ],
    )


def compare_scaling(options):
    """The same 20 prompts as ten steps and as one, with a cache too small to hold them all at once."""
    common = "--data", options.data, "--cache-mb", options.cache_mb or 512
    shapes = {
        prompts: measure(__file__, "treadle", *common, "--prompts", prompts, "--steps", 20 // prompts)
        for prompts in (2, 20)
    }
    print_table(
        ["Prompts in a step", "Step", "Peak memory"],
        [[prompts, f"{fmean(r['seconds']):.1f} s", f"{r['peak_gib']:.2f} GiB"] for prompts, r in shapes.items()],
    )


if __name__ == "__main__":
    modes = {"cpu": compare_cpu, "exact": compare_exact, "scaling": compare_scaling, "gpu": gpu_step.compare}
    modes |= {"release": compare_release, "families": compare_families, "treadle": run_treadle, "trl": run_trl}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("--data", default="hf:openai/gsm8k:main:train", help="GSM8K's training set")
    parser.add_argument("--model", default=MODEL, help="for the modes treadle and trl")
    parser.add_argument("--dtype", default="float32", help="for the modes treadle and trl")
    parser.add_argument("--release", default="e3318cc", help="the commit that the mode release compares with")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--reward", choices=["random", "math"], default="random")
    parser.add_argument("--cache-mb", type=float)
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--rehearse", action="store_true", help="gpu: tiny shapes, to try the script on any machine")
    arguments = parser.parse_args()
    modes[arguments.mode](arguments)
