"""What a run's workers compute with: said when they start, and counted at each step."""

import logging
from typing import Any

import torch

from treadle.engine.native import NativeSampler, sampler_usage
from treadle.learner.planned import PlannedLearner
from treadle.monitor.metrics import Metrics
from treadle.ops.resolving import in_words

log = logging.getLogger(__name__)

Kernels = dict[str, list[dict[str, Any]]]
"""A report from each learner and from each sampler that runs Treadle's own operators."""


def announce(kernels: Kernels, on_card: bool) -> None:
    used = {role: sorted({in_words(each["operators"]) for each in own}) for role, own in kernels.items() if own}
    if len({words for own in used.values() for words in own}) == 1:
        said = f"Kernels: {used['learners'][0]}."
    else:
        said = " ".join(f"Kernels of the {role}: {'; '.join(own)}." for role, own in used.items())
    graphs = all(each["graphs"] for each in kernels["samplers"])
    if on_card and "samplers" in used:
        said += f" CUDA graphs are {'on' if graphs else 'off'}."
    log.info("%s", said)


def usage(sampler: object, learner: PlannedLearner, device: torch.device, exact: bool) -> Metrics:
    """Metrics of this process's workers since the last call. An exact run's repeat, so none may depend on timing."""
    if exact:
        return learner.usage()
    metrics = learner.usage() | (sampler_usage(sampler) if isinstance(sampler, NativeSampler) else {})
    if device.type == "cuda":
        metrics["memory/peak_gib"] = torch.cuda.max_memory_allocated(device) / 2**30
        torch.cuda.reset_peak_memory_stats(device)
    return metrics
