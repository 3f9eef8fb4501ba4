"""A producer that knows nothing of Treadle: `python foreign_producer.py ADDRESS RUN_ID MODEL`.

For each policy version it sends four interleaved groups of four, and one stray record. Five of the 17 are bad.
"""

import sys
import time
from urllib.parse import quote

import ray
import torch
import transfer_queue as tq
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

GROUPS, SAMPLES = 4, 4
RESPONSE_LENGTHS = {(0, 0): 0, (0, 1): 1}

address, run_id, model_folder = sys.argv[1:]
run = quote(run_id, safe="-_.")
tokenizer = AutoTokenizer.from_pretrained(model_folder)


@torch.no_grad()
def sample(model, group, length):
    chat = [{"role": "user", "content": f"question {group}"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    response, logprobs = [], []
    for _ in range(length):
        distribution = model(torch.tensor([prompt + response])).logits[0, -1].log_softmax(-1)
        response.append(torch.multinomial(distribution.exp(), 1).item())
        logprobs.append(distribution[response[-1]].item())
    return {
        "prompt_token_ids": torch.tensor(prompt),
        "response_token_ids": torch.tensor(response, dtype=torch.int64),
        "response_logprobs": torch.tensor(logprobs),
    }


def send(version, group, index, fields, **tags):
    request = f"request-{group}-{index}"
    tag = {
        "schema_name": "vllm.trajectory",
        "schema_version": "v1alpha1",
        "status": "complete",
        "run_id": run_id,
        "request_id": request,
        "engine_id": "foreign",
        "model_id": model_folder,
        "policy_version": version,
        "created_at_ns": time.time_ns(),
        "group_id": f"prompt-{group}",
        "sample_index": index,
    }
    tq.kv_put(f"{run}:{version}:{request}:{index}", f"rollout-{run}-{version}", fields, tag | tags)


def produce(bulletin):
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    model = PeftModel.from_pretrained(model, bulletin["weights"]).eval()
    version = bulletin["policy_version"]
    send(version, 0, 99, sample(model, 0, 2))
    for index in range(SAMPLES):
        for group in range(GROUPS):
            fields, tags = sample(model, group, RESPONSE_LENGTHS.get((group, index), 6)), {}
            if group < 2:
                fields["rewards"] = torch.tensor(float(index))
            if group == 2:  # The last group's rows are found by their prompt.
                tags["row"] = group
            match group, index:
                case 0, 3:
                    fields["response_logprobs"][2] = torch.nan
                case 1, 0:
                    fields["prompt_token_ids"] = fields["prompt_token_ids"].float()
                case 2, 3:
                    tags["model_id"] = "another/model"
                case 3, 3:
                    fields["response_token_ids"][0] = 10**6
            send(version, group, index, fields, **tags)


torch.manual_seed(0)
ray.init(address=address, _node_ip_address="127.0.0.1")
tq.init()
partition, answered = f"bulletin-{run}", None
while not (bulletin := tq.kv_list(partition).get(partition, {}).get("latest", {})).get("finished"):
    if bulletin and bulletin["policy_version"] != answered:
        produce(bulletin)
        answered = bulletin["policy_version"]
    time.sleep(0.05)
tq.get_client().close()
