"""Tiny random checkpoints, and transformers as the oracle for them."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from treadle import Row, Trajectory

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START, END, TURN_END = 0, 1, 2
VOCAB = 260
TEMPLATE = (
    "<s>{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<eot>\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def make_tokenizer(template=TEMPLATE):
    """One token for each byte, so that a test can count tokens by eye, and one merge: `ab`."""
    symbols = ["<s>", "</s>", "<eot>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "extra_special_tokens": ["<eot>"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def make_model(folder, family="llama", *, template=TEMPLATE, edit=None, shard_size="1GB", **shape):
    defaults = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "bos_token_id": START,
        "eos_token_id": END,
        "pad_token_id": END,
    }
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **defaults | shape))
    with torch.no_grad():
        # transformers starts biases at 0 and norms at 1, which would hide a decoder that ignores them.
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.2)
        if edit:
            edit(model)
    model.generation_config.eos_token_id = [END, TURN_END]
    model.save_pretrained(folder, max_shard_size=shard_size)
    make_tokenizer(template).save_pretrained(folder)
    return str(folder)


def oracle(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def oracle_distribution(model, tokens, temperature=1.0, vocab=None):
    """Log-probs of the token after each of `tokens`."""
    return (model(torch.tensor([list(tokens)])).logits[0, :, :vocab] / temperature).log_softmax(-1)


def oracle_logprobs(model, tokens, temperature=1.0, vocab=None):
    """Aligned with `tokens`: the first entry is 0."""
    tokens = [int(token) for token in tokens]
    chosen = oracle_distribution(model, tokens, temperature, vocab)[:-1].gather(-1, torch.tensor(tokens[1:])[:, None])
    return torch.cat([torch.zeros(1), chosen[:, 0]])


def random_tokens(length, seed=0):
    return np.random.default_rng(seed).integers(3, VOCAB, length).tolist()


def row(prompt, answer, **fields):
    tokens = np.array([*prompt, *answer])
    return Row(tokens=tokens, mask=np.arange(len(tokens)) >= len(prompt), **fields)


def trajectory(group="g", episode=0, reward=1.0, prompt=(5, 6), answer=(7, 8), version=0, **fields):
    sampled = np.arange(len(prompt) + len(answer)) >= len(prompt)
    arrays = {"mask": sampled, "logprobs": -1.0 * sampled, "versions": np.where(sampled, version, -1)}
    return Trajectory(tokens=[*prompt, *answer], group=group, episode=episode, reward=reward, **arrays | fields)


def disturb(learner, size=0.05, **adapter):
    """Moves a fresh policy away from its start, where LoRA's B is zero and hides half of the gradient."""
    generator = torch.Generator().manual_seed(1)
    for tensor in learner.publish(**adapter).tensors.values():
        tensor.add_(torch.randn(tensor.shape, generator=generator).to(tensor) * size)
    return learner


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(each) + "\n" for each in rows))
    return str(path)


def read_lines(text):
    return [json.loads(line) for line in text.splitlines()]
