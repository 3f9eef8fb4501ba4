"""Samples a saved adapter on a Treadle server: python examples/sample_adapter.py URL ADAPTER_URI PROMPT"""

import os
import sys

import httpx

url, adapter_uri, prompt = sys.argv[1:]
http = httpx.Client(base_url=url, headers={"X-API-Key": os.environ.get("TREADLE_API_KEY", "me")}, timeout=None)

model = http.get("/v1/models").raise_for_status().json()["data"][0]["id"]
body = {"messages": [{"role": "user", "content": prompt}], "adapter_uri": adapter_uri, "num_samples": 4}
reply = http.post(f"/samplers/{model}/sample", json=body | {"max_tokens": 32, "seed": 0})
if reply.is_error:
    sys.exit(reply.json()["detail"])
for sequence in reply.json()["sequences"]:
    print(repr(sequence["text"]))
