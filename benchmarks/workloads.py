"""The CPU's workloads: SmolLM2-135M-Instruct with LoRA of rank 16 on every linear layer, at temperature 1, with no KL
and one update a step. The reward is random, so that every group trains.
"""

import csv
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP, RANK, LR = 8, 16, 1e-4
LAYER_WEIGHTS, HEAD_WEIGHTS, LORA_WEIGHTS = 106_168_320, 28_311_552, 4_884_480

INTENTS = [
    *("card_arrival", "activate_my_card", "change_pin", "exchange_rate", "lost_or_stolen_card", "request_refund"),
    *("cancel_transfer", "top_up_failed", "transaction_charged_twice", "declined_card_payment"),
]
HELD_OUT = 150


@dataclass(frozen=True)
class Workload:
    prompts: int
    new_tokens: int
    rows: Callable
    """From the `--data` of the command line to a value for `data.train`."""
    prompt_settings: dict = field(default_factory=dict)

    def chats(self, data):
        from treadle.data import load_tasks

        rows, settings = self.rows(data), self.prompt_settings
        texts = [row["prompt"] for row in rows] if isinstance(rows, list) else [t.prompt for t in load_tasks(rows)]
        system = [{"role": "system", "content": settings["system_prompt"]}] if settings else []
        return [[*system, {"role": "user", "content": text + settings.get("prompt_suffix", "")}] for text in texts]


def routing_rows(path):
    """Ten of the intents in Banking77's train.csv (Casanueva et al. 2020)."""
    with Path(path).open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["category"] in INTENTS]
    random.Random(0).shuffle(rows)
    return [{"prompt": row["text"], "answer": row["category"]} for row in rows[HELD_OUT:]]


WORKLOADS = {
    "cpu": Workload(4, 128, lambda source: f"{source}@[0:256]"),
    "routing": Workload(
        16,
        8,
        routing_rows,
        {
            "system_prompt": f"Route the bank customer's message to one of these intents: {', '.join(INTENTS)}.",
            "prompt_suffix": "\nIntent?",
        },
    ),
}


def step_flops(result):
    """The matrix products that each step needs, a shared prefix counting once. Attention is left out.

    A token passes the frozen layers three times: sampled, trained, and for its gradient. So does a trained one pass the
    head. The adapter has a fourth pass, for its own gradient.
    """
    counts = zip(result["tokens/computed"], result["tokens/trained"], strict=True)
    return [
        2 * (computed * (3 * LAYER_WEIGHTS + 4 * LORA_WEIGHTS) + trained * 3 * HEAD_WEIGHTS)
        for computed, trained in counts
    ]
