"""The native engine's throughput on a CPU, beside vLLM's and llama.cpp's.

    python benchmarks/against_vllm.py --python .venv-vllm/bin/python [--llama-cpp FOLDER_OF_ITS_PROGRAMS]

SmolLM2-135M-Instruct, with no adapter: 4 prompts of 90 tokens, 8 samples of each, 128 new tokens, prefill
included. Both go through the Sampler interface with log-probs, on every core, one after the other. Each round has new
prompts, and the best round after a warm-up counts. vLLM gets Intel's OpenMP if its environment has it.

llama.cpp runs its own `llama-batched-bench` on the same shapes with random weights, which needs the `gguf` package. It
draws no tokens and gives no log-probs, and its 32 sequences share one prompt, with the other three's prefill added.
Build it for the processor: conda-forge's build has no AVX, and is several times slower.
"""

import argparse
import asyncio
import json
import os
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

from harness import measure, print_table, report

PROMPTS, PROMPT_TOKENS, GROUP = 4, 90, 8


def start(contender, options):
    from treadle.chat import Chat

    contender, _, dtype = contender.partition(", ")
    if contender == "native":
        import treadle

        return treadle.NativeSampler(treadle.load_model(options.model, device="cpu", dtype=dtype))
    from treadle.vllm.config import VllmConfig
    from treadle.vllm.sampler import VllmSampler

    os.environ |= {"OMP_NUM_THREADS": str(options.threads), "CUDA_VISIBLE_DEVICES": ""}
    if (openmp := Path(options.python).absolute().parents[1] / "lib" / "libiomp5.so").is_file():
        os.environ["LD_PRELOAD"] = str(openmp)
    flags = {"max_model_len": PROMPT_TOKENS + options.tokens, "enforce_eager": contender != "vllm-compiled"}
    config = VllmConfig(launch=True, python=options.python, options=flags)
    return VllmSampler(Chat(options.model), config, lora_rank=0, dtype=dtype)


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


def write_gguf(model, path, dtype):
    import gguf
    import numpy as np
    from transformers import AutoConfig

    shape, writer, chance = AutoConfig.from_pretrained(model), gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    width, hidden, keys = shape.hidden_size, shape.intermediate_size, shape.num_key_value_heads * shape.head_dim
    writer.add_context_length(shape.max_position_embeddings)
    writer.add_embedding_length(width)
    writer.add_block_count(shape.num_hidden_layers)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(shape.num_attention_heads)
    writer.add_head_count_kv(shape.num_key_value_heads)
    writer.add_layer_norm_rms_eps(shape.rms_norm_eps)
    writer.add_vocab_size(shape.vocab_size)
    writer.add_tokenizer_model("none")
    layer = {"attn_norm": (width,), "attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    layer |= {"attn_output": (width, width), "ffn_norm": (width,), "ffn_gate": (hidden, width)}
    layer |= {"ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    sizes = {f"blk.{at}.{name}": size for at in range(shape.num_hidden_layers) for name, size in layer.items()}
    for name, size in (sizes | {"token_embd": (shape.vocab_size, width), "output_norm": (width,)}).items():
        kind = gguf.GGMLQuantizationType["BF16" if dtype == "bfloat16" and size[1:] else "F32"]
        weight = chance.standard_normal(size, np.float32) * 0.02
        writer.add_tensor(f"{name}.weight", gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(options, dtype):
    def bench(*flags):
        command = [
            Path(options.llama_cpp, "llama-batched-bench"),
            "-m",
            path,
            "-c",
            8192,
            "-t",
            options.threads,
            *flags,
        ]
        command += ["-npp", PROMPT_TOKENS, "--output-format", "jsonl"]
        output = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True).stdout
        return [json.loads(line) for line in output.splitlines() if line.startswith("{")]

    with tempfile.TemporaryDirectory() as folder:
        write_gguf(options.model, path := Path(folder, "model.gguf"), dtype)
        prefills = bench("-ntg", 1, "-npl", ",".join([str(PROMPTS)] * options.rounds))
        decodes = bench(
            "-pps", "-kvu", "-ntg", options.tokens, "-npl", ",".join([str(PROMPTS * GROUP)] * options.rounds)
        )
    seconds = min(each["t_pp"] for each in prefills) + min(each["t_tg"] for each in decodes)
    return PROMPTS * GROUP * options.tokens / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True, help="the interpreter of vLLM's environment")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--llama-cpp", help="the folder that has llama-batched-bench")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--compiled", action="store_true", help="also try vLLM with torch.compile")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        return run(options.contender, options)
    shared = [f"--{key}={getattr(options, key)}" for key in ("python", "model", "tokens", "rounds", "threads")]
    contenders = ["native", "vllm", *(["vllm-compiled"] if options.compiled else [])]
    speeds = {
        name: [max(measure(__file__, f"--contender={name}, {dtype}", *shared)["rounds"]) for dtype in options.dtypes]
        for name in contenders
    }
    if options.llama_cpp:
        speeds["llama.cpp"] = [llama_cpp(options, dtype) for dtype in options.dtypes]
    rows = [(name, *(f"{speed:.0f}" for speed in own)) for name, own in speeds.items()]
    return print_table(("Tokens/s", *options.dtypes), rows)


if __name__ == "__main__":
    main()
