"""Starts a vLLM server on loopback, in an environment of its own."""

import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
import torch

from treadle.chat import Chat
from treadle.errors import TreadleError
from treadle.runtime.device import card_of, choose_dtype, dtype_name
from treadle.runtime.hub import model_folder
from treadle.vllm.config import KEY_VARIABLE, SHARED_GPU, VllmConfig, flag_name
from treadle.vllm.tied_head import is_tied, untied_copy

RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM takes for its largest rank."""
LOG_LINES = 40
STOP_SECONDS = 5
ENTRY = "vllm.entrypoints.launchers.api_server.entry"
"""`vllm serve` fails in a build that is installed under another name."""


def server_flags(chat: Chat, config: VllmConfig, lora_rank: int, dtype: str, cuda: bool) -> list[str]:
    if lora_rank > RANKS[-1]:
        raise TreadleError(f"vLLM takes adapters up to rank {RANKS[-1]}, not {lora_rank}.")
    if dtype == "auto":
        dtype = "bfloat16" if cuda else "float32"
    flags: dict[str, Any] = {
        "served-model-name": "base",
        "host": "127.0.0.1",
        "dtype": dtype,
        "tensor-parallel-size": config.tensor_parallel,
        "generation-config": "vllm",
        "logprobs-mode": "processed_logprobs",
        "max-logprobs": 256,
        "enable-scale-out": True,
        "enable-prompt-tokens-details": True,
        "disable-uvicorn-access-log": True,
    }
    if chat.remote_code:
        flags["trust-remote-code"] = True
    if lora_rank:
        # Answers under way keep the adapter that they began with, so a batch can hold several versions.
        flags |= {"enable-lora": True, "max-lora-rank": next(r for r in RANKS if r >= lora_rank), "max-loras": 4}
        if chat.routing:
            flags["enable-mixed-moe-lora-format"] = True
    if not cuda:
        # There, a seeded request crashes the engine if its prompt is read in chunks.
        flags |= {"enforce-eager": True, "enable-chunked-prefill": False}
    elif not config.devices:
        flags |= {"enable-sleep-mode": True, "gpu-memory-utilization": SHARED_GPU}
    if cuda and chat.routing:
        flags["enable-return-routed-experts"] = True
    if config.transfer == "nccl" or (config.transfer == "auto" and cuda and config.devices and not lora_rank):
        flags["weight-transfer-config"] = {"backend": "nccl"}
    flags |= {flag_name(key): value for key, value in config.options.items()}
    return [word for flag, value in flags.items() for word in _words(flag, value)]


def server_environment(config: VllmConfig, key: str, deterministic: bool) -> dict[str, str]:
    environment = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"} | dict(os.environ)
    environment |= dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"), "1")
    environment |= dict.fromkeys(("VLLM_SERVER_DEV_MODE", "VLLM_ALLOW_RUNTIME_LORA_UPDATING", "PYTHONSAFEPATH"), "1")
    environment |= {"VLLM_HOST_IP": "127.0.0.1", "RAY_USAGE_STATS_ENABLED": "0", KEY_VARIABLE: key}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    if config.python:
        environment.pop("PYTHONPATH", None)
    if config.devices:
        environment |= {"CUDA_VISIBLE_DEVICES": ",".join(map(str, config.devices)), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return environment | ({"VLLM_BATCH_INVARIANT": "1"} if deterministic else {})


class Launched:
    """A server that answers its health check. It ends with this process, and then `scratch` is removed."""

    def __init__(
        self, chat: Chat, config: VllmConfig, scratch: Path, *, lora_rank: int, dtype: str, deterministic: bool
    ) -> None:
        python = config.interpreter()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.key = secrets.token_hex(16)
        self._log = scratch / "vllm.log"
        cuda = torch.cuda.is_available() or bool(config.devices)
        if dtype == "auto" and torch.cuda.is_available():
            dtype = dtype_name(choose_dtype(dtype, card_of(torch.device("cuda")), model_type=chat.model_type))
        flags = server_flags(chat, config, lora_rank, dtype, cuda)
        self.untied = (
            None if cuda or lora_rank or not is_tied(chat.model) else untied_copy(chat.model, scratch / "model")
        )
        model = self.untied or model_folder(chat.model, weights=True).absolute()
        environment = server_environment(config, self.key, deterministic)
        environment["PATH"] = f"{Path(python).absolute().parent}{os.pathsep}{environment.get('PATH', os.defpath)}"
        flags.append(_install_key_check(scratch, environment))
        watchdog = [sys.executable, "-I", str(Path(__file__).with_name("watchdog.py")), str(os.getpid()), str(scratch)]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*watchdog, python, "-m", ENTRY, f"--model={model}", "--port", str(port), *flags],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            self._await_health(config.start_seconds)
        except BaseException:
            self.close()
            raise

    def log_tail(self) -> str:
        """The log's last lines and its first errors. The engine's own error comes long before the end."""
        lines = self._log.read_text(errors="replace").splitlines()
        causes = [line for line in lines[:-LOG_LINES] if "Error: " in line][:3]
        return "Its log ends:\n" + "\n".join(line[:400] for line in (*causes, *lines[-LOG_LINES:]))

    def close(self) -> None:
        if self.process.poll() is not None:
            return
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.process.pid).children():
                child.terminate()
        try:
            self.process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def _await_health(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with httpx.Client(trust_env=False, timeout=2) as http:
            while self.process.poll() is None:
                with suppress(httpx.TransportError):
                    if http.get(f"{self.url}/health").is_success:
                        return
                if time.monotonic() > deadline:
                    raise TreadleError(f"vLLM did not start within vllm.start_seconds, {seconds:g}. {self.log_tail()}")
                time.sleep(0.2)
        tail = self.log_tail()
        hint = " Set vllm.python to the interpreter of its environment." if "No module named 'vllm'" in tail else ""
        raise TreadleError(f"vLLM failed to start.{hint} {tail}")


def _install_key_check(scratch: Path, environment: dict[str, str]) -> str:
    """Puts the middleware on the server's path, and returns the flag that names it."""
    folder = scratch / "middleware"
    folder.mkdir(mode=0o700, exist_ok=True)
    shutil.copyfile(Path(__file__).with_name("key_check.py"), folder / "treadle_key_check.py")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), environment.get("PYTHONPATH")]))
    return "--middleware=treadle_key_check.KeyCheck"


def _words(flag: str, value: Any) -> list[str]:
    if isinstance(value, bool) and "." not in flag:
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, list | tuple) and "." not in flag:
        return [f"--{flag}", *map(str, value)]
    return [f"--{flag}={value if isinstance(value, str) else json.dumps(value)}"]
