"""`treadle init`."""

import csv
import shlex
from pathlib import Path

from treadle.errors import TreadleError
from treadle.monitor.terminal import say

TRAIN_ROWS, TEST_ROWS = 200, 32
CONFIG = """\
model = "HuggingFaceTB/SmolLM2-135M-Instruct"  # A hub id, or a folder.
dtype = "fastest"
reward = "reward.py:score"
steps = 30

[data]
train = "train.csv"
eval = { test = "test.csv" }  # Prompts that are scored, and never trained on.

[rollout]
prompts = 4      # In each step.
group_size = 8   # Answers to each prompt.
max_tokens = 24  # Raise it if your answers are longer.

[optimizer]
lr = 1e-3  # Quick, for so easy a task. Use 1e-4 or less for a hard one.

[eval]
every = 2
stop_at = 0.9
"""
REWARD = '''\
def score(completion: str, answer: str) -> float:
    """`completion` is what the model wrote, and `answer` is the row's. A higher number is better."""
    words = [word.strip(".,!?\\"'") for word in completion.lower().split()]
    if answer.lower() not in words:
        return 0.0
    return 1 / len(words)  # Partial credit, so that a shorter answer beats a longer one.
'''


def init(folder: Path = Path(), /) -> None:
    """Write a small project that trains as it is: a config, two CSV files and a reward.

    Parameters
    ----------
    folder
        Where to put it. The default is the working folder.
    """
    from treadle.recipes import orders

    texts = {"run.toml": CONFIG, "reward.py": REWARD}
    tables = {"train.csv": orders.train()[:TRAIN_ROWS], "test.csv": orders.test()[:TEST_ROWS]}
    if taken := [name for name in (*texts, *tables) if (folder / name).exists()]:
        raise TreadleError(f"{folder / taken[0]} exists already. Name a new folder, as in `treadle init my-project`.")
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_text(text)
    for name, rows in tables.items():
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    enter = "" if folder == Path() else f"  cd {shlex.quote(str(folder))}\n"
    say(f"Wrote {', '.join([*texts, *tables])}. To train:\n{enter}  treadle train run.toml")
