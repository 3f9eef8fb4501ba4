"""A real mixture of experts on a CPU: agreement with transformers, decode speed, and what routing replay buys.

    python benchmarks/moe.py

granite-3.1-1b-a400m-instruct in float32. Decoding is 4 prompts x 8 samples at temperature 1, timed as the difference
between a long and a short generation, so that reading the prompts is left out on both sides. The gap is that of a
float32 learner to a bfloat16 sampler, on the same samples with replay on and off.
"""

import sys
import time
from dataclasses import replace

from harness import measure, print_table, report

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = ["Why is the sky blue?", "Explain how a loom works.", "What is 17 times 23?", "Describe a quiet harbour."]
GROUP, SHORT, LONG = 8, 2, 22


def prompts(chat):
    return [
        chat.encode([{"role": "system", "content": "Be thorough."}, {"role": "user", "content": q}]) for q in QUESTIONS
    ]


def decode_speed(generate):
    generate(1)
    seconds = []
    for tokens in (SHORT, LONG):
        began = time.perf_counter()
        generate(tokens)
        seconds.append(time.perf_counter() - began)
    return len(QUESTIONS) * GROUP * (LONG - SHORT) / (seconds[1] - seconds[0])


def sample_rows(sampler, tokens):
    import numpy as np

    import treadle

    sampler.release_memory()
    params = treadle.SamplingParams(n=GROUP, max_tokens=tokens, stop_ids=(), seed=0)
    futures = [(prompt, sampler.submit(prompt, params)) for prompt in prompts(sampler.chat)]
    return [
        treadle.Row(
            tokens=np.array(prompt + sample.tokens),
            mask=np.arange(len(prompt) + tokens) >= len(prompt),
            routes=sample.routes,
            inputs={"sampled": np.array([0.0] * len(prompt) + sample.logprobs)},
        )
        for prompt, future in futures
        for sample in future.result()
    ]


def run_treadle():
    import treadle

    sampler = treadle.NativeSampler(treadle.load_model(MODEL, device="cpu"))
    (sample,) = sampler.submit(
        prompts(sampler.chat)[0], treadle.SamplingParams(max_tokens=0, prompt_logprobs=True)
    ).result()
    report(speed=decode_speed(lambda tokens: sample_rows(sampler, tokens)), logprobs=sample.prompt_logprobs[1:])


def run_transformers():
    import torch
    from transformers import AutoModelForCausalLM

    from treadle.chat import Chat

    chat, model = Chat(MODEL), AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    first = torch.tensor(prompts(chat)[0])
    logprobs = model(first[None]).logits[0, :-1].log_softmax(-1).gather(-1, first[1:, None])[:, 0].tolist()
    batch = chat.tokenizer.pad({"input_ids": prompts(chat)}, padding_side="left", return_tensors="pt")
    options = {"do_sample": True, "top_k": 0, "num_return_sequences": GROUP}
    speed = decode_speed(
        lambda tokens: model.generate(**batch, **options, min_new_tokens=tokens, max_new_tokens=tokens)
    )
    report(speed=speed, logprobs=logprobs)


def run_replay():
    import numpy as np

    import treadle

    model = treadle.load_model(MODEL, device="cpu")
    rows = sample_rows(treadle.NativeSampler(model, treadle.EngineConfig(dtype="bfloat16")), LONG)
    learner, figures = treadle.LocalLearner(model), {}
    for name, given in (("on", rows), ("off", [replace(row, routes=None) for row in rows])):
        result = learner.forward(given)
        gaps = np.concatenate(
            [abs(lp - r.inputs["sampled"])[r.mask] for lp, r in zip(result.logprobs, rows, strict=True)]
        )
        figures[name] = {"mean": gaps.mean(), "max": gaps.max(), "differ": result.routing["moe/would_differ"]}
    report(**figures)


if __name__ == "__main__":
    if sys.argv[1:]:
        {"treadle": run_treadle, "transformers": run_transformers, "replay": run_replay}[sys.argv[1]]()
        sys.exit()
    ours, theirs, replay = (measure(__file__, part) for part in ("treadle", "transformers", "replay"))
    difference = max(abs(a - b) for a, b in zip(ours["logprobs"], theirs["logprobs"], strict=True))
    print_table(
        ["Measure", "Result"],
        [
            ["Largest difference from transformers' log-probs", f"{difference:.1e}"],
            [
                "Decoding",
                f"{ours['speed']:.0f} tokens/s against {theirs['speed']:.0f}: {ours['speed'] / theirs['speed']:.1f}x",
            ],
            *(
                [f"Gap with replay {name}", f"mean {replay[name]['mean']:.4f}, largest {replay[name]['max']:.2f}"]
                for name in ("on", "off")
            ),
            ["Routes that the learner would have chosen differently", f"{replay['on']['differ']:.1%}"],
        ],
    )
