"""GRPO against a Treadle server, with an HTTP library alone: python examples/json_grpo.py URL"""

import argparse
import os
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx

parser = argparse.ArgumentParser()
parser.add_argument("url")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--lr", type=float, default=1e-3)
args = parser.parse_args()
http = httpx.Client(base_url=args.url, headers={"X-API-Key": os.environ.get("TREADLE_API_KEY", "me")}, timeout=None)


def post(path, **body):
    reply = http.post(path, json=body)
    if reply.is_error:
        sys.exit(reply.json()["detail"])
    return reply.json()


def rollout(task):
    """A group of answers to one task, as rows and their rewards."""
    options = {"adapter_uri": uri, "num_samples": 8, "max_tokens": 8, "seed": 1000 * step + task["index"]}
    group = post(f"/samplers/{model}/sample", **task["input"], **options)
    samples = [{"index": task["index"], "text": s["text"], "stop_reason": s["stop_reason"]} for s in group["sequences"]]
    grades = post(f"/datasets/{dataset}/grade", samples=samples)["grades"]
    return [(s["row"], g["reward"]) for s, g in zip(group["sequences"], grades, strict=True) if g["reward"] is not None]


session = post("/sessions")["id"]
model = http.get("/v1/models").json()["data"][0]["id"]
adapter = post(f"/sessions/{session}/adapters", lora={"rank": 8})["id"]
# The lesson: begin the answer with a digit.
tasks = [{"prompt": f"What is {a} + {b}?"} for a in range(10) for b in range(10)]
dataset = post(f"/sessions/{session}/datasets", rows=tasks, reward="regex", reward_options={"pattern": r"^\d"})["id"]

for step in range(args.steps):
    uri = post(f"/adapters/{adapter}/publish")["adapter_uri"]
    batch = post(f"/datasets/{dataset}/batch", step=step, size=8, seed=0)["tasks"]
    with ThreadPoolExecutor(len(batch)) as pool:  # Requests made at once share the server's batch.
        groups = list(pool.map(rollout, batch))
    rows, advantages = [], []
    for group in filter(None, groups):
        rewards = [reward for _, reward in group]
        rows += [row for row, _ in group]
        advantages += [(r - statistics.mean(rewards)) / (statistics.pstdev(rewards) + 1e-6) for r in rewards]
    post(f"/adapters/{adapter}/forward_backward", rows=rows, advantages=advantages)
    post(f"/adapters/{adapter}/optim_step", lr=args.lr)
    print(f"step {step} reward {statistics.mean(reward for group in groups for _, reward in group):.3f}")

print(post(f"/adapters/{adapter}/save", name="final")["adapter_uri"])
http.delete(f"/sessions/{session}")
