"""The engine's own costs. Use an idle machine.

python benchmarks/engine_costs.py speculation   # the tail of a batch, with and without engine.speculate
python benchmarks/engine_costs.py quantized     # sampling from a quantised base, beside a dense one
python benchmarks/engine_costs.py growth        # the cost of a request as the prefix cache fills
"""

import argparse
import tempfile
import time
from statistics import median

import numpy as np
import torch
from harness import print_table
from model_shapes import write_shape

import treadle
from treadle.engine.core import Engine
from treadle.engine.request import Request
from treadle.model.loading import Model, empty_decoder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOTICE = (
    "The library on Mill Street will close at six on Friday, because the roof over the reading room is being mended. "
    "Books that are due on that day may be brought back on Monday with no fine. The children's story hour moves to the "
    "town hall, where it starts half an hour later than usual, and parents are asked to use the side door."
)
TASKS = {
    "Copying a notice": f"Repeat this notice word for word, with Tuesday in place of Monday.\n\n{NOTICE}",
    "Writing a story": "Write a story about a lighthouse keeper.",
}


def timed(engine, chat, requests):
    began, requests = time.perf_counter(), [Request(prompt, params, chat) for prompt, params in requests]
    for request in requests:
        engine.add(request)
    while engine.busy:
        engine.step()
    return time.perf_counter() - began, [sample.tokens for each in requests for sample in each.future.result()]


def speculation():
    model, rows = treadle.load_model(MODEL, device="cpu"), []
    for task, text in TASKS.items():
        prompt, ratios, same = model.chat.encode(text), [], True
        for seed in range(5):
            params = treadle.SamplingParams(n=2, max_tokens=72, temperature=0.7, seed=seed)
            engines = [Engine(model, treadle.EngineConfig(speculate=on)) for on in (False, True)]
            for engine in engines:  # The tail of a batch has long since read its prompts.
                timed(engine, model.chat, [(prompt, treadle.SamplingParams(max_tokens=0))])
            (plain, tokens), (guessing, others) = (timed(engine, model.chat, [(prompt, params)]) for engine in engines)
            ratios.append(plain / guessing)
            same &= tokens == others
        rows.append([task, f"{median(ratios):.2f}x", f"{min(ratios):.2f}x to {max(ratios):.2f}x", same])
    print_table(["", "Median speed-up", "Over five seeds", "The same tokens"], rows)


def quantized():
    rows, prompts = [], np.random.default_rng(0).integers(3, 1000, (4, 90)).tolist()
    for n in (1, 8):
        requests = [(prompt, treadle.SamplingParams(n=n, max_tokens=64, stop_ids=())) for prompt in prompts]
        rows.append([len(prompts) * n])
        for quantize in (None, "int8", "int4"):
            model = treadle.load_model(MODEL, device="cpu", dtype="fastest", quantize=quantize)
            seconds = min(timed(Engine(model, treadle.EngineConfig()), model.chat, requests)[0] for _ in range(2))
            rows[-1].append(f"{len(prompts) * n * 64 / seconds:.0f}")
    print_table(["Sequences", "Dense: tokens/s", "int8", "int4"], rows)


def growth():
    with tempfile.TemporaryDirectory() as folder:
        write_shape(folder, "toy")
        chat = treadle.Chat(folder)
        decoder = empty_decoder(chat, torch.device("cpu"), torch.float32).materialize(torch.device("cpu"))
    for weight in decoder.parameters():
        weight.normal_(0, 0.02)
    model, random = Model(chat, decoder), np.random.default_rng(0)

    def cost(engine, prompts, n):
        params = treadle.SamplingParams(n=n, max_tokens=4, stop_ids=())
        requests = [([*range(2, 22), *random.integers(2, 500, 20).tolist()], params) for _ in range(prompts)]
        return f"{timed(engine, chat, requests)[0] / prompts * 1000:.2f} ms"

    engine = Engine(model, treadle.EngineConfig(cache_mb=2048))
    print_table(["Prompts cached", "A request"], [[2500 * at, cost(engine, 2500, 1)] for at in range(5)])
    fresh = ([prompts, cost(Engine(model, treadle.EngineConfig()), prompts, 16)] for prompts in (64, 512, 2048))
    print_table(["Groups of 16 at once", "A group"], list(fresh))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["speculation", "quantized", "growth"])
    globals()[parser.parse_args().mode]()
