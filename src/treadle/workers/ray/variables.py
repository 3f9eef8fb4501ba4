"""Gives workers the trainer's environment variables, which Ray would leave behind."""

import os
import re

OWN_TO_A_MACHINE = re.compile(
    r"(RAY|SLURM|SSH|XDG|KUBERNETES|LD|DYLD|CONDA|NVIDIA|OMP|MKL|PMIX?|OMPI)_|PYTHON"
    r"|.*(_SOCKET_IFNAME|_VISIBLE_DEVICES|_HOST_IP|_IB_HCA)$"
    r"|(PATH|HOME|HOSTNAME|USER|LOGNAME|SHELL|PWD|OLDPWD|TMPDIR|DISPLAY|VIRTUAL_ENV|_)$"
)
READ_AT_IMPORT = re.compile(r"(HF|TRANSFORMERS|TOKENIZERS|TORCH|PYTORCH|TRITON|NCCL|CUDA)_(?!.*(TOKEN|KEY|SECRET))")


def inherited_variables() -> tuple[dict[str, str], dict[str, str]]:
    """Those that a process must start with, and the rest. Ray shows and logs the first, so no secret is among them."""
    passed = {name: value for name, value in os.environ.items() if not OWN_TO_A_MACHINE.match(name)}
    early = {name: value for name, value in passed.items() if READ_AT_IMPORT.match(name)}
    return early, {name: value for name, value in passed.items() if name not in early}


def inherit(variables: dict[str, str]) -> None:
    os.environ.update(variables)
