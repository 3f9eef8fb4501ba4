"""A GRPO script from TRL. Only the import and the last two lines are Treadle's.

python examples/from_trl.py [MODEL] [STEPS]
"""

import sys

from datasets import Dataset

import treadle

MODEL = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = int(sys.argv[2]) if sys.argv[2:] else 20

things = ["a bicycle", "the moon", "bread", "a violin"]
dataset = Dataset.from_list([{"prompt": [{"role": "user", "content": f"Describe {t}."}], "limit": 60} for t in things])


def short(completions, limit, **kwargs):
    return [-abs(len(chat[0]["content"]) - wanted) / wanted for chat, wanted in zip(completions, limit, strict=True)]


def polite(completions, **kwargs):
    return [float("please" in chat[0]["content"].lower()) for chat in completions]


settings = {"out": "runs/short", "steps": STEPS, "rollout.group_size": 4, "rollout.max_tokens": 32}
treadle.train({"model": MODEL, "data": {"train": dataset}, "reward": [short, polite]}, settings)
