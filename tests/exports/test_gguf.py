"""An export, converted and run by llama.cpp."""

import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import runs

import treadle
from treadle.recipes import orders


@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="It needs llama.cpp: run make test-gguf.")
def test_llama_cpp_gives_what_the_model_learned(tmp_path):
    run = treadle.train("demo", {"out": str(tmp_path / "run")})
    model, gguf, socket = (
        treadle.export(run.path, tmp_path / "model", merge=True),
        tmp_path / "m.gguf",
        tmp_path / "s.sock",
    )
    convert = Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py")
    subprocess.run([sys.executable, convert, model, "--outfile", gguf, "--outtype", "f32"], check=True)
    serve = ["llama-server", "--offline", "--model", gguf, "--host", socket, "--ctx-size", "512", "--threads", "1"]
    with (
        subprocess.Popen(serve) as server,
        httpx.Client(transport=httpx.HTTPTransport(uds=str(socket)), timeout=120) as client,
    ):
        try:
            runs.wait_until(lambda: socket.exists() and client.get("http://localhost/health").is_success)
            for row in orders.test()[:4]:
                body = {"messages": [{"role": "user", "content": row["prompt"]}], "temperature": 0, "max_tokens": 16}
                reply = client.post("http://localhost/v1/chat/completions", json=body).json()
                assert reply["choices"][0]["message"]["content"].rstrip(".") == row["answer"]
        finally:
            server.terminate()
