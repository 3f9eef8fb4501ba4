"""Where vLLM runs, and with which of its own options."""

import shutil
import sys
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from treadle.errors import TreadleError
from treadle.types.settings import Settings

KEY_VARIABLE = "VLLM_API_KEY"
SHARED_GPU = 0.4
"""The share of a GPU that vLLM takes if the learner is on it too."""
OWN_GPU = 0.9
"""The share that it takes of a GPU of its own."""

_LAUNCH_KEYS = {"python", "tensor_parallel", "devices", "options", "start_seconds"}
_OURS = "Treadle sets it"
_OTHER_MODEL = "vLLM would not compute what the learner does"
_REFUSED = {
    **dict.fromkeys(("model", "served-model-name", "host", "port", "uds", "config", "root-path", "grpc"), _OURS),
    **dict.fromkeys(("logprobs-mode", "generation-config", "override-generation-config", "headless"), _OURS),
    **dict.fromkeys(("enable-scale-out", "enable-lora", "max-lora-rank", "lora-modules"), _OURS),
    **dict.fromkeys(("weight-transfer-config", "api-server-count"), _OURS),
    **dict.fromkeys(("hf-overrides", "revision", "tokenizer", "logits-processors"), _OTHER_MODEL),
    **dict.fromkeys(("tokens-only", "skip-tokenizer-init"), "stop strings need vLLM's tokenizer"),
    "lora-target-modules": "vLLM would ignore the rest of an adapter",
    "data-parallel-size": "use several `urls`, or replicas in [cluster]",
    "tensor-parallel-size": "use vllm.tensor_parallel",
    "dtype": "use the top-level `dtype`",
    "api-key": f"set {KEY_VARIABLE}",
}


class VllmConfig(Settings):
    """Samples through vLLM in place of the native engine."""

    urls: tuple[str, ...] = ()
    """Running servers to attach to. Their key, if any, is read from `VLLM_API_KEY`."""
    launch: bool = False
    """Starts a server on loopback, which ends with this process."""
    python: str | None = None
    """The interpreter of the environment that vLLM is installed in. By default it is this one."""
    tensor_parallel: int = Field(1, ge=1)
    """GPUs for each launched server."""
    devices: tuple[int, ...] = ()
    """GPUs for a launched server alone, numbered as `nvidia-smi` does. By default it shares this process's."""
    options: dict[str, Any] = {}  # noqa: RUF012
    """vLLM's own flags for a launched server, such as `gpu_memory_utilization = 0.4`. A table is passed as JSON."""
    weights_folder: str | None = None
    """Where weights are written for the servers, which must see the same path. By default, a temporary folder."""
    transfer: Literal["auto", "disk", "nccl"] = "auto"
    """How a whole model travels. `auto` takes NCCL if the server offers it, as a launched one with `devices` does."""
    check_weights: bool = True
    """Compares a running server's log-probs with the model's own, which loads the model once on this CPU."""
    start_seconds: float = Field(900, gt=0)
    """How long a launched server may take to start."""
    control_seconds: float = Field(600, gt=0)
    """The deadline of each call that pauses, loads weights, sleeps or wakes."""
    request_seconds: float = Field(3600, gt=0)
    """The deadline of each request for samples."""

    @property
    def enabled(self) -> bool:
        return self.launch or bool(self.urls)

    def interpreter(self) -> str:
        python = shutil.which(Path(self.python).expanduser() if self.python else sys.executable)
        if python is None:
            raise TreadleError(f"vllm.python is {self.python!r}, which is not a program. See docs/vllm.md.")
        return python

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.launch and self.urls:
            raise ValueError("set vllm.urls or vllm.launch, not both")
        if bad := [url for url in self.urls if not url.startswith(("http://", "https://"))]:
            raise ValueError(f"vllm.urls holds {bad[0]!r}, which does not start with http:// or https://")
        if len({url.rstrip("/") for url in self.urls}) < len(self.urls):
            raise ValueError("vllm.urls names a server twice")
        changed = [key for key, field in VllmConfig.model_fields.items() if getattr(self, key) != field.default]
        if changed and not self.enabled:
            raise ValueError(f"vllm.{changed[0]} needs vllm.launch or vllm.urls")
        if not self.launch and (unused := _LAUNCH_KEYS.intersection(changed)):
            raise ValueError(f"vllm.{min(unused)} needs vllm.launch: a running server keeps its own settings")
        if self.devices and len(set(self.devices)) < self.tensor_parallel:
            raise ValueError(f"vllm.tensor_parallel is {self.tensor_parallel}, but vllm.devices names fewer GPUs")
        for key in self.options:
            flag = flag_name(key).partition(".")[0].removeprefix("no-")
            if not flag or key.startswith("-") or "=" in key:
                raise ValueError(f"vllm.options has {key!r}: write a flag's full name, without its leading dashes")
            # vLLM takes the start of a flag for the whole of it.
            if refused := [name for name in _REFUSED if name.startswith(flag)]:
                raise ValueError(f"vllm.options cannot hold {key}: {_REFUSED[min(refused, key=len)]}")
        return self


def flag_name(key: str) -> str:
    """Only the part before a dot is the flag. The rest names a field of its JSON."""
    flag, dot, field = key.partition(".")
    return flag.replace("_", "-") + dot + field
