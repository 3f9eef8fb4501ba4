"""GRPO with the Tinker SDK alone: python examples/tinker_grpo.py [URL] [STEPS]

It teaches the server's model to answer with one field of a sentence, and nothing else.
"""

import itertools
import os
import random
import re
import sys
from statistics import fmean, pstdev

import tinker

FIELDS = [
    "Alice Bruno Chen Dara Elena Farid Grace Hugo Ines Jonas Kiran Lena Marco Nadia Omar Priya",
    "2 3 4 5 6 7 8 9 12 15 18 20 24 30 36 48",
    "lamps chairs kettles notebooks candles helmets blankets pencils mirrors baskets clocks ladders",
    "Paris Lisbon Oslo Dublin Madrid Vienna Prague Cairo Tokyo Denver Boston Sydney Lima Toronto Berlin Rome",
    "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
]
SENTENCE = "{} ordered {} {}, to be delivered to {} on {}. Give only the city."
HELD_OUT, PROMPTS, GROUP, MAX_TOKENS = 100, 8, 8, 16
RANK, LEARNING_RATE = 32, 5e-4  # The server's alpha is 32, so this rank makes the adapter's scale 1.


def f1(answer, city):
    words = re.findall(r"\w+", answer.lower())
    return 2 * (city.lower() in words) / (len(words) + 1)


def as_datum(prompt, sequence, advantage):
    tokens, skipped = prompt + sequence.tokens, [0.0] * (len(prompt) - 1)
    inputs = {
        "target_tokens": tokens[1:],
        "logprobs": skipped + sequence.logprobs,
        "advantages": skipped + [advantage] * len(sequence.tokens),
    }
    return tinker.Datum(model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=inputs)


def train(service, model, steps):
    trainer = service.create_lora_training_client(model, rank=RANK, seed=0, train_unembed=False).result()
    tokenizer, generator = trainer.get_tokenizer(), random.Random(0)
    orders = generator.sample(list(itertools.product(*map(str.split, FIELDS))), HELD_OUT + steps * PROMPTS)

    def attempts(orders, samples, temperature):
        """For each order: its prompt, the current policy's answers, and their rewards."""
        sampler, pending = trainer.save_weights_and_get_sampling_client().result(), []
        for order in orders:
            messages = [{"role": "user", "content": SENTENCE.format(*order)}]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            params = tinker.SamplingParams(
                max_tokens=MAX_TOKENS, temperature=temperature, seed=generator.getrandbits(31)
            )
            pending.append((prompt, order[3], sampler.sample(tinker.ModelInput.from_ints(prompt), samples, params)))
        for prompt, city, future in pending:
            group = future.result().sequences
            yield prompt, group, [f1(tokenizer.decode(each.tokens, skip_special_tokens=True), city) for each in group]

    def evaluate(when):
        exact = fmean(rewards == [1] for _, _, rewards in attempts(orders[-HELD_OUT:], 1, temperature=0))
        print(f"held-out exact match {when}: {exact:.2f}", flush=True)

    evaluate("before")
    for step in range(steps):
        data, seen = [], []
        for prompt, group, rewards in attempts(orders[step * PROMPTS :][:PROMPTS], GROUP, temperature=1):
            seen += rewards
            if spread := pstdev(rewards):
                for each, reward in zip(group, rewards, strict=True):
                    advantage = (reward - fmean(rewards)) / spread
                    data.append(as_datum(prompt, each, advantage / (PROMPTS * GROUP)))  # Tinker's losses are sums.
        if data:
            backward = trainer.forward_backward(data, "ppo")
            update = trainer.optim_step(tinker.AdamParams(learning_rate=LEARNING_RATE, eps=1e-8, grad_clip_norm=1))
            backward.result()
            update.result()
        print(f"step {step + 1}: reward {fmean(seen):.3f}", flush=True)
    evaluate("after")
    print("saved", trainer.save_weights_for_sampler("final").result().path)


def main(url="http://127.0.0.1:8000", steps=12):
    address = {"base_url": url, "api_key": os.environ.get("TINKER_API_KEY", "tml-example")}
    (model,) = tinker.RestClient(**address).get_server_capabilities().result().supported_models
    with tinker.ServiceClient(**address) as service:
        train(service, model.model_name, int(steps))


if __name__ == "__main__":
    main(*sys.argv[1:])
