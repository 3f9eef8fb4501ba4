"""What a slow judge and a mix add to a step. The model is tiny, so that little else is in the time.

A step has the CPU workload's 4 prompts x 8 samples. The judge is a server on loopback that takes a second a call.
"""

import json
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import median

sys.path.sort(
    key=lambda entry: Path(entry).resolve() == Path(__file__).resolve().parent
)  # Its queue.py is not Python's.
sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tiny
from harness import print_table

import treadle


class SlowJudge(BaseHTTPRequestHandler):
    def do_POST(self):
        score = len(self.rfile.read(int(self.headers["Content-Length"]))) % 11
        time.sleep(1)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": json.dumps({"score": score})}}]}).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


with tempfile.TemporaryDirectory() as folder, Server(("127.0.0.1", 0), SlowJudge) as server:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    config = {
        "model": tiny.make_model(Path(folder, "model")),
        "steps": 12,
        "reward": lambda completion: len(completion) % 11,
        "data": {"train": [{"prompt": f"question {row}"} for row in range(64)]},
        "rollout": {"prompts": 4, "group_size": 8, "max_tokens": 16},
    }
    judge = {"judge": {"url": f"http://127.0.0.1:{server.server_port}", "model": "any"}}
    seconds = {}
    for name, changes in {
        "Plain": {},
        "A mix of one source": {"mix.only.weight": 1},
        "The judge": {"reward": judge},
    }.items():
        run = treadle.train(config, changes | {"out": Path(folder, name)}, quiet=True)
        seconds[name] = median(line["time/step"] for line in run.metrics)
    print_table(["", "Step", "Added"], [[n, f"{s:.2f} s", f"{s - seconds['Plain']:.2f} s"] for n, s in seconds.items()])
