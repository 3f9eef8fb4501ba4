"""Copies of published weights. They outlive the learner's next update, so that a late server can catch up."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from treadle.chat import Chat
from treadle.errors import TreadleError
from treadle.model.adapter_shape import PEFT_PREFIX
from treadle.model.config import target_of
from treadle.model.decoder import Decoder
from treadle.model.excerpts import excerpt, excerpted_names
from treadle.model.files.checkpoint import ModelFiles
from treadle.model.files.weights import check_complete, write_tensors
from treadle.model.loading import empty_decoder
from treadle.model.lora import Adapter, peft_rank
from treadle.model.peft_files import write_peft
from treadle.runtime.buckets import in_buckets
from treadle.runtime.hub import model_folder
from treadle.types import Weights
from treadle.vllm.tied_head import EMBEDDING, HEAD

SHARD_BYTES = 2**30


@dataclass(eq=False)
class WeightCopy:
    name: str
    """What servers call it. No two have the same, so nothing that is cached under one can serve another."""
    version: int
    folder: Path
    tensors: dict[str, Tensor] = field(default_factory=dict)
    """A whole model in host memory, for NCCL."""
    excerpts: dict[str, Tensor] = field(default_factory=dict)
    """Of what the servers are given, under the names that it was published by."""
    stacked_experts: bool = False
    users: int = 0

    def delete(self) -> None:
        self.tensors = {}
        shutil.rmtree(self.folder, ignore_errors=True)


class WeightCopies:
    """Makes the copies of weights that vLLM loads, and checks them: vLLM only logs a missing tensor."""

    def __init__(self, chat: Chat, folder: Path, lora_rank: int) -> None:
        self._chat = chat
        self._folder = folder
        self._lora_rank = lora_rank
        self._serials = count(1)
        self.with_head = False
        """Whether the server holds a tied head apart from the embedding."""
        self._first_model: Mapping[str, Tensor] | None = None

    def take(self, weights: Weights, dtype: torch.dtype, *, on_disk: bool, in_memory: bool) -> WeightCopy:
        """Copies the weights. `dtype` and the place are for a whole model; an adapter goes to disk as it is."""
        name = f"{self._folder.name}-{next(self._serials)}"
        snapshot = WeightCopy(name, weights.version, self._folder / name)
        try:
            snapshot.folder.mkdir()
            if weights.lora_alpha is None:
                self._take_model(weights, snapshot, dtype, on_disk, in_memory)
            else:
                self._take_adapter(weights, snapshot)
        except BaseException as error:
            snapshot.delete()
            if isinstance(error, OSError):
                raise TreadleError(f"Weights cannot be written for vLLM: {error}. See vllm.weights_folder.") from error
            raise
        return snapshot

    @cached_property
    def _decoder(self) -> Decoder | None:
        """The model's shapes without storage, or None for an architecture that our decoder lacks."""
        try:
            return empty_decoder(self._chat, torch.device("cpu"), torch.float32, plain=True)
        except TreadleError:
            return None

    def _take_adapter(self, weights: Weights, snapshot: WeightCopy) -> None:
        tensors = {name: tensor.detach().to("cpu", copy=True) for name, tensor in weights.tensors.items()}
        twins = {name.replace(f".lora_{a}.", f".lora_{b}.") for name in tensors for a, b in ("AB", "BA")}
        if missing := twins - tensors.keys():
            raise TreadleError(f"The adapter lacks {len(missing)} of its tensors, such as {min(missing)}.")
        rank = peft_rank(tensors, self._chat.routing.experts if self._chat.routing else 0)
        if rank > self._lora_rank:
            raise TreadleError(f"The adapter has rank {rank}, but vLLM was set up for at most {self._lora_rank}.")
        if self._decoder is not None:
            adapts = lambda module: f"{PEFT_PREFIX}{module}.lora_A.weight" in tensors  # noqa: E731
            check_complete(Adapter(self._decoder, rank, 1, adapts, torch.float32).peft_views(), tensors, "The adapter")
        snapshot.excerpts = {name: excerpt(tensors[name]) for name in excerpted_names(tensors)}
        snapshot.stacked_experts = any(target_of(name) == "experts" for name in tensors)
        names = None if self._decoder is None else self._decoder.arch.names.experts
        if names:
            # vLLM knows a block by its name in the checkpoint, and ignores an update under PEFT's.
            ours, theirs = (f".{block}.experts." for block in (names.peft_block, names.block))
            tensors = {name.replace(ours, theirs): tensor for name, tensor in tensors.items()}
        write_peft(replace(weights, tensors=tensors), self._chat.model, snapshot.folder)

    def _take_model(
        self, weights: Weights, snapshot: WeightCopy, dtype: torch.dtype, on_disk: bool, in_memory: bool
    ) -> None:
        shapes: dict[str, Tensor] = {}
        excerpted = set(excerpted_names(weights.tensors))

        def noted() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights.tensors.items():
                shapes[name] = tensor.to("meta")
                if name in excerpted:
                    snapshot.excerpts[name] = _on_host(excerpt(tensor), dtype)
                yield name, tensor

        named = noted()
        if self._decoder is not None and self._decoder.arch.names.as_loaded:  # vLLM knows only the checkpoint's names.
            named = ModelFiles(self._chat.model).rewritten(named, self._decoder.arch, rest=False)
        copies = ((name, _on_host(tensor, dtype)) for name, tensor in named)
        for index, shard in enumerate(in_buckets(copies, SHARD_BYTES)):
            if self.with_head and EMBEDDING in shard:
                shard[HEAD] = shard[EMBEDDING].clone()
            if on_disk:
                write_tensors(shard, snapshot.folder / f"model-{index:05}.safetensors")
            if in_memory:
                snapshot.tensors |= shard
        expected = self._decoder.checkpoint_views() if self._decoder is not None else self._first_model or shapes
        check_complete(expected, shapes, "The published model")
        self._first_model = expected
        shutil.copyfile(model_folder(self._chat.model) / "config.json", snapshot.folder / "config.json")


def _on_host(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    kind = dtype if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", kind, copy=True, memory_format=torch.contiguous_format)
