"""Keeps a producer's sampler on the weights that its trainer has published."""

from pathlib import Path
from typing import cast

from treadle.errors import ProofFailed, TreadleError
from treadle.protocols import ProvableSampler, Sampler
from treadle.queue.transport import TrainerStatus, Transport
from treadle.runtime.hub import ADAPTER_CONFIG
from treadle.types import Weights

WHOLE_MODEL = "model.safetensors"


class WeightFollower:
    """The producer's side of a weight sync: it loads each version that the trainer publishes."""

    def __init__(self, transport: Transport, sampler: Sampler, steps: int) -> None:
        self._transport, self._sampler, self._steps = transport, sampler, steps
        self._loaded: tuple[int, int] | None = None

    def catch_up(self) -> TrainerStatus | None:
        """The latest status, whose weights the sampler now has."""
        status = self._transport.bulletin()
        if status and status.finished and self._loaded is None and status.version < self._steps:
            return None  # It is left from a shorter run, which the trainer is about to extend.
        while status and status.weights and (status.restart, status.version) != self._loaded:
            try:
                _load(self._sampler, _read(Path(status.weights), status.version))
                self._loaded = status.restart, status.version
            except ProofFailed:
                raise
            except TreadleError as error:
                # The trainer deletes old versions. If it has not moved on, the fault is real.
                missed, status = status, self._transport.bulletin()
                if status is None or status.weights == missed.weights:
                    raise TreadleError(f"The trainer's weights cannot be loaded from here: {error}") from error
        return status


def _load(sampler: Sampler, weights: Weights) -> None:
    from treadle.workers.weight_proof import prove_published

    sampler.update_weights(weights)
    if hasattr(sampler, "weight_excerpts"):  # A user's own sampler is held to the gap alone.
        prove_published(cast(ProvableSampler, sampler), weights)


def _read(folder: Path, version: int) -> Weights:
    from treadle.model.files.weights import read_tensors
    from treadle.model.peft_files import read_peft

    if (folder / ADAPTER_CONFIG).exists():
        return read_peft(folder, version)
    return Weights(tensors=dict(read_tensors([folder / WHOLE_MODEL])), version=version)
