"""The chat templates that `trl` ships, each on a tokenizer that has its control tokens, as a base model's would."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import tiny

from treadle import Chat

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
SHIPPED = sorted(path.stem for path in FOLDER.glob("*.jinja"))
CONTROL = re.compile(
    r"<\|[^<>\s'+]+>|<[\w\"]+\|>|<\N{FULLWIDTH VERTICAL LINE}[^<>\s]+>|\[/?[A-Z_]{4,}\]|</?(?:think|assistant)>"
    r"|<(?:start|end)_of_\w+>|</s>"
)
PHI = ["<|system|>", "<|user|>"]  # Its template puts these together from the role.


def source(name):
    return (FOLDER / f"{name}.jinja").read_text()


def tokenizer_for(template):
    tokenizer = tiny.make_tokenizer(template)
    tokenizer.add_tokens(sorted({*CONTROL.findall(template), *PHI}), special_tokens=True)
    return tokenizer


def save_chat(folder, template):
    """No weights. The files name no stop token but the end of text."""
    tokenizer_for(template).save_pretrained(folder)
    Path(folder, "config.json").write_text(json.dumps({"model_type": "llama", "max_position_embeddings": 32768}))
    return str(folder)


def chat_for(folder, name, **options):
    from treadle.chat import ChatConfig

    return Chat(save_chat(folder, source(name)), ChatConfig(options=options))


def make_model(folder, template, **shape):
    tokenizer = tokenizer_for(template)
    tiny.make_model(folder, **{"vocab_size": len(tokenizer), "max_position_embeddings": 8192} | shape)
    tokenizer.save_pretrained(folder)
    return str(folder)
