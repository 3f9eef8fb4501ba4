"""Times a whole RL step. The contenders take their steps in turn, in one run. Use an idle machine.

    python benchmarks/step.py cpu [--data gsm8k/train.jsonl] [--release COMMIT] [--trl]
    python benchmarks/step.py routing --data banking77/train.csv [--release COMMIT] [--trl]
    python benchmarks/step.py modes [--data gsm8k/train.jsonl]      # quantised bases and bit-exact mode
    python benchmarks/step.py families [--data gsm8k/train.jsonl]   # beside TRL
    python benchmarks/step.py scaling [--data gsm8k/train.jsonl]
    python benchmarks/step.py gpu

workloads.py has the CPU's two workloads, and gpu_step.py the GPU's.
"""

import argparse
import random
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import gpu_step
from harness import end_turn, print_table, report, take_turns
from workloads import GROUP, LR, MODEL, RANK, WORKLOADS, step_flops

ROOT = Path(__file__).parents[1]
TRL_STEPS = 3  # Each takes minutes.
LAUNCHED = time.perf_counter()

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


class TakeTurns:
    timeout = 86_400

    def on_step(self, step, metrics):
        end_turn()


def run_treadle(options):
    import treadle

    workload, rewards = WORKLOADS[options.workload], random.Random(0)
    rollout = {"prompts": options.prompts or workload.prompts, "group_size": GROUP, "max_tokens": workload.new_tokens}
    start_up = []

    class TimeStartUp:
        def on_step(self, step, metrics):
            start_up.append(time.perf_counter() - LAUNCHED - metrics["time/step"])

    with tempfile.TemporaryDirectory() as out:
        config = {
            "model": options.model,
            "out": out,
            "steps": options.steps,
            "device": "cpu",
            "dtype": options.dtype,
            "quantize": options.quantize,
            "deterministic": options.deterministic,
            "reward": lambda completion, answer: rewards.random(),
            "data": {"train": workload.rows(options.data), "shuffle": False, **workload.prompt_settings},
            "rollout": rollout | ({"choices": True} if options.choices else {}),
            "lora": {"rank": RANK, "targets": every_linear_layer(options.model)},
            "optimizer": {"lr": LR},
            "engine": {"cache_mb": options.cache_mb},
        }
        run = treadle.train(config, quiet=True, callbacks=[TimeStartUp(), TakeTurns()])
    keys = "time/rollout", "tokens/sampled", "tokens/trained", "tokens/computed", "gap/mean_abs"
    columns = {key: [line[key] for line in run.metrics] for key in keys}
    report(seconds=[line["time/step"] for line in run.metrics], start_up=start_up[0], **columns)


def run_trl(options):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    workload, began, seconds = WORKLOADS[options.workload], [], []

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_, **__):
            began.append(time.perf_counter())

        def on_step_end(self, *_, **__):
            seconds.append(time.perf_counter() - began[-1])
            end_turn()

    with tempfile.TemporaryDirectory() as out:
        settings = GRPOConfig(
            out,
            max_steps=options.steps,
            num_generations=GROUP,
            per_device_train_batch_size=GROUP,
            gradient_accumulation_steps=workload.prompts,
            max_completion_length=workload.new_tokens,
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
            train_dataset=Dataset.from_list([{"prompt": chat} for chat in workload.chats(options.data)]),
            reward_funcs=lambda completions, **_: [random.random() for _ in completions],
            peft_config=LoraConfig(r=RANK, target_modules="all-linear"),
            callbacks=[Stopwatch()],
        ).train()
    report(seconds=seconds, start_up=began[0] - LAUNCHED)


def contender(options, side, *flags, workload="cpu", **variables):
    return [side, "--workload", workload, "--data", options.data, "--steps", options.steps, *flags], variables


def steady(result):
    return median(result["seconds"][1:])


def speed_up(result, baseline):
    """The median over the steps after the first, each set beside the baseline's step of the same turn."""
    return median(theirs / ours for ours, theirs in zip(result["seconds"][1:], baseline["seconds"][1:], strict=False))


def print_results(results, **more_columns):
    baseline = next(iter(results.values()))
    rows = [
        [
            name,
            f"{result['start_up']:.0f} s",
            f"{steady(result):.1f} s",
            f"{speed_up(result, baseline):.2f}x",
            f"{result['peak_gib']:.2f} GiB",
            f"{max(result['gap/mean_abs']):.1g}" if "gap/mean_abs" in result else "",
            *(column.get(name, "") for column in more_columns.values()),
        ]
        for name, result in results.items()
    ]
    print_table(["", "Start-up", "Step", "Speed-up", "Peak memory", "Largest gap", *more_columns], rows)


def dtypes():
    from treadle.runtime.device import choose_dtype, dtype_name

    return list(dict.fromkeys(["float32", dtype_name(choose_dtype("fastest", None))]))


def peak_flops(dtype):
    import torch

    from treadle.ops.cpu.compiler import SOURCES

    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-pthread", *["-DBFLOAT16"] * (dtype == "bfloat16")]
        source = f"-I{SOURCES[0].parent}", ROOT / "benchmarks/peak.c"
        subprocess.run(["cc", *flags, *source, "-o", f"{folder}/peak"], check=True)
        command = [f"{folder}/peak", str(torch.get_num_threads())]
        return 1e9 * median(float(subprocess.check_output(command)) for _ in range(9))


def compare_release(options):
    """Beside an earlier commit, in float32 and in whatever `fastest` means here. TRL runs in the latter."""
    workload = options.mode
    for dtype in dtypes():
        with tempfile.TemporaryDirectory() as folder:
            archive = subprocess.check_output(["git", "archive", options.release, "src"], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
            ours = options, "treadle", "--dtype", dtype
            contenders = {
                options.release: contender(*ours, workload=workload, PYTHONPATH=f"{folder}/src"),
                "Treadle": contender(*ours, workload=workload),
            }
            if workload == "routing":
                contenders["Treadle, `choices`"] = contender(*ours, "--choices", workload=workload)
            if options.trl and dtype == dtypes()[-1]:
                contenders["TRL"] = contender(options, "trl", "--dtype", dtype, "--steps", TRL_STEPS, workload=workload)
            results = take_turns(__file__, contenders)
        peak, shares = peak_flops(dtype), {}
        for name in (options.release, "Treadle") if workload == "cpu" else ():
            flops = zip(step_flops(results[name]), results[name]["seconds"], strict=True)
            shares[name] = f"{median([work / seconds for work, seconds in flops][1:]) / peak:.0%}"
        print(f"\nIn {dtype}, where the processor's peak is {peak / 1e9:.0f} GFLOP/s:")
        print_results(results, **({"Share of the peak": shares} if shares else {}))
        if "TRL" in results:
            print(f"Treadle is {speed_up(results['Treadle'], results['TRL']):.1f} times as fast as TRL.")


def compare_modes(options):
    modes = {"Plain": [], "`int8`": ["--quantize", "int8"], "`int4`": ["--quantize", "int4"]}
    modes["Bit-exact"] = ["--deterministic"]
    print_results(take_turns(__file__, {name: contender(options, "treadle", *flags) for name, flags in modes.items()}))


def compare_families(options):
    with tempfile.TemporaryDirectory() as folder:
        write_qwen_3_5(folder)
        for name, model in (("granite-4.0-350m", "ibm-granite/granite-4.0-350m"), ("A random Qwen3.5", folder)):
            sides = {f"{name}, {side}": contender(options, side, "--model", model) for side in ("trl", "treadle")}
            print_results(take_turns(__file__, sides))


def compare_scaling(options):
    """The same 20 prompts as ten steps and as one, with a cache too small to hold them all at once."""
    shapes = {
        prompts: contender(options, "treadle", "--cache-mb", 512, "--prompts", prompts, "--steps", 20 // prompts)
        for prompts in (2, 20)
    }
    results = take_turns(__file__, shapes)
    print_table(
        ["Prompts in a step", "Step", "Peak memory"],
        [[prompts, f"{median(r['seconds']):.1f} s", f"{r['peak_gib']:.2f} GiB"] for prompts, r in results.items()],
    )


if __name__ == "__main__":
    modes = {"cpu": compare_release, "routing": compare_release, "modes": compare_modes, "scaling": compare_scaling}
    modes |= {"families": compare_families, "gpu": gpu_step.compare, "treadle": run_treadle, "trl": run_trl}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("--data", default="hf:openai/gsm8k:main:train", help="the workload's training set")
    parser.add_argument("--release", default="3dd56d6", help="cpu, routing: the commit to compare with")
    parser.add_argument("--trl", action="store_true", help="cpu, routing: time TRL too")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rehearse", action="store_true", help="gpu: tiny shapes, to try the script on any machine")
    one = parser.add_argument_group("one contender, in the modes treadle and trl")
    one.add_argument("--workload", choices=WORKLOADS, default="cpu")
    one.add_argument("--model", default=MODEL)
    one.add_argument("--dtype", default="float32")
    one.add_argument("--prompts", type=int)
    one.add_argument("--cache-mb", type=float)
    one.add_argument("--quantize")
    one.add_argument("--deterministic", action="store_true")
    one.add_argument("--choices", action="store_true")
    arguments = parser.parse_args()
    modes[arguments.mode](arguments)
