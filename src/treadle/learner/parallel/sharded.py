"""One rank of a learner whose model is sharded. Every rank makes the same calls, each with its own rows.

The model's weights, and with `lora.rank = 0` their gradients and moments, are sharded. Adapters and the value head are
small, so every rank has them whole, and their gradients are summed once, before the update.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from treadle.chat import Chat
from treadle.learner.activations import NEVER, PassLimits
from treadle.learner.config import LearnerConfig
from treadle.learner.local import LocalLearner
from treadle.learner.optimizer import MOMENTS, MasterAdamW
from treadle.learner.packing import pack_rows
from treadle.learner.parallel.dims import ParallelDims
from treadle.learner.parallel.shards import Layout, load_sharded, local
from treadle.learner.passes import Held, Passes
from treadle.learner.policy import Policy
from treadle.learner.stems import Stem, Work
from treadle.model.config import LoraConfig
from treadle.model.loading import Model
from treadle.model.policy_files import OPTIMIZER, WEIGHTS, read_manifest, write_manifest
from treadle.model.protocol import LanguageModel, Substitute
from treadle.model.weights import read_tensors, write_tensors
from treadle.ops.resolving import kernel_report
from treadle.runtime.device import card_of, on_device_thread
from treadle.types import DEFAULT_ADAPTER, Loss, Row, Scores

FILLER = Row(tokens=np.zeros(2, np.int32), mask=np.array([False, True]))


class ShardedLearner(LocalLearner):
    """Make it on the device thread, once the process group is up."""

    def __init__(
        self,
        chat: Chat,
        device: torch.device,
        dtype: torch.dtype,
        lora: LoraConfig,
        config: LearnerConfig,
        *,
        seed: int,
        value_head: bool,
        exact: bool,
    ) -> None:
        dims = ParallelDims(device.type, shard=dist.get_world_size())
        self._load_model = partial(load_sharded, chat, dims, device, dtype, exact=exact)
        model = Model(chat, self._load_model(masters=False))
        super().__init__(model, lora, config, seed=seed, value_head=value_head)

    def published(self, adapter: str = DEFAULT_ADAPTER) -> Iterator[tuple[str, Tensor]]:
        """The policy's tensors one by one, gathered as they are asked for. Every rank must ask for them all."""
        policy = self._policy(adapter)
        layout = Layout(policy.views)
        for parameter in layout.names:
            master = policy.optimizer.master(parameter)
            yield from layout.gather(parameter, master if policy.adapter else master.to(self._base.dtype))

    def kernels(self) -> dict[str, Any]:
        card = card_of(self._base.device)
        return kernel_report(self._base.ops) | {"card": card and asdict(card)}

    def version_and_alpha(self, adapter: str) -> tuple[int, float | None]:
        policy = self._policy(adapter)
        return policy.optimizer.steps, policy.adapter.alpha if policy.adapter else None

    @on_device_thread
    def save(self, folder: str | Path, *, adapter: str = DEFAULT_ADAPTER) -> None:
        """The first rank gathers each file in its host's memory, and writes it."""
        policy, folder, writes = self._policy(adapter), Path(folder), dist.get_rank() == 0
        layout, failure = Layout(policy.all_views), None
        for file, kinds in _contents(policy).items():
            tensors = {
                name + suffix: tensor.to("cpu", copy=True)
                for suffix, part_of in kinds.items()
                for parameter in layout.names
                for name, tensor in layout.gather(parameter, part_of(parameter))
                if writes
            }
            try:
                if writes and not failure:
                    folder.mkdir(parents=True, exist_ok=True)
                    write_tensors(tensors, folder / file)
            except Exception as error:  # Raised below: the other ranks would wait for this one for ever.
                failure = error
        if failure:
            raise failure
        if writes:
            write_manifest(folder, policy.lora, policy.value_head is not None, policy.optimizer.steps)

    def _restore(self, policy: Policy, folder: Path, optimizer: bool) -> None:
        layout, contents = Layout(policy.all_views), _contents(policy)
        files = {
            file: dict(read_tensors([folder / file])) for file in ([WEIGHTS, OPTIMIZER] if optimizer else [WEIGHTS])
        }
        policy.optimizer.restart(read_manifest(folder)[2] if optimizer else 0)
        for file, tensors in files.items():
            for suffix, part_of in contents[file].items():
                own = {name.removesuffix(suffix): tensor for name, tensor in tensors.items() if name.endswith(suffix)}
                layout.scatter(own, part_of, str(folder / file))
        policy.optimizer.copy_masters_to_parameters()

    def _new_policy(self, lora: LoraConfig, seed: int, value_head: bool) -> Policy:
        return Policy(
            self._base, lora, seed, value_head, self._chat.model, lambda _: self._load_model(masters=True), ShardedAdamW
        )

    @on_device_thread
    def _make_passes(
        self, work: Work, policy: Policy | None, rows: Sequence[Row], loss: Loss | None, kept: int, scale: float
    ) -> Passes:
        failures: list[Exception] = []
        (recomputes,) = _most(self._base.device, work.most_tokens() > kept)
        shared = loss and partial(_share_of, loss, failures)
        passes = _PassesInStep(policy or self._base, rows, shared, 0 if recomputes else NEVER, scale)
        passes.run(work)
        (policy.decoder if policy else self._base).reshard()  # type: ignore[attr-defined]
        if failures:
            raise failures[0]
        return passes

    def _smaller(self, limits: PassLimits, work: Work, longest_row: int) -> PassLimits | None:
        """One rank cannot try again alone: the others are waiting for it in the middle of a pass."""
        return None


class _PassesInStep(Passes):
    """Each pass gathers the weights from all ranks, so one with less to do makes passes that count for nothing."""

    def __init__(
        self, policy: Policy | LanguageModel, rows: Sequence[Row], loss: Loss | None, kept: int, scale: float
    ) -> None:
        super().__init__(policy, rows, loss, kept, scale)
        self._idle = Passes(policy, [FILLER], loss and _nothing, kept)

    def run(self, work: Work, held: Held = ()) -> None:
        packs, stems = _most(self._decoder.device, len(work.packs), len(work.stems))
        (filler,) = pack_rows([FILLER], 1)
        for _ in range(packs - len(work.packs)):
            self._idle.score(filler, ())
        super().run(work, held)
        for _ in range(stems - len(work.stems)):
            with self._idle.holding(Stem(filler, Work([filler])), ()):
                self.run(Work())


class ShardedAdamW(MasterAdamW):
    """Its masters are this rank's shares, as plain tensors. Gradients arrive as means over the ranks."""

    def clear_gradients(self) -> None:
        super().clear_gradients()
        for parameter in self._masters:
            parameter.grad = None

    @torch.no_grad()
    def copy_masters_to_parameters(self) -> None:
        for parameter, master in self._masters.items():
            if local(parameter).data_ptr() != master.data_ptr():  # FSDP may move a shard when it pads it.
                local(parameter).copy_(master)

    def _make_master(self, parameter: Tensor) -> Tensor:
        return local(parameter)

    def unscale(self, scale: float) -> bool:
        return not _most(next(iter(self._masters)).device, not super().unscale(scale))[0]

    def _gradient_holders(self) -> Iterable[Tensor]:
        return self._masters.keys()

    def _local_gradients(self) -> list[Tensor]:
        return [local(gradient) for gradient in super()._local_gradients()]

    def _gradient_norm(self) -> Tensor:
        shards: list[Tensor] = []
        copies: list[Tensor] = []
        for parameter, master in self._masters.items():
            master.grad = None if parameter.grad is None else local(parameter.grad)
            (shards if isinstance(parameter, DTensor) else copies).append(self.gradient(parameter))
        if copies:
            flat = torch.nn.utils.parameters_to_vector(copies)
            dist.all_reduce(flat)
            for gradient, total in zip(copies, flat.split([each.numel() for each in copies]), strict=True):
                gradient.copy_(total.view_as(gradient) / dist.get_world_size())
        norm = torch.nn.utils.get_total_norm
        squares = norm(shards).to(next(iter(self._masters)).device).square()
        dist.all_reduce(squares)
        return (squares + norm(copies).square()).sqrt()


def _most(device: torch.device, *counts: int) -> list[int]:
    """The largest of each count among the ranks."""
    most = torch.tensor(counts, dtype=torch.int64, device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return most.tolist()


def _contents(policy: Policy) -> dict[str, dict[str, Substitute]]:
    """Each file's tensors, by the suffix of their names."""
    moments: dict[str, Substitute] = {f".{name}": partial(policy.optimizer.moment, name=name) for name in MOMENTS}
    return {WEIGHTS: {"": policy.optimizer.master}, OPTIMIZER: moments}


def _share_of(loss: Loss, failures: list[Exception], scores: Scores) -> tuple[Tensor, dict[str, Tensor]]:
    """FSDP averages the ranks' gradients, and a loss is a sum. A loss that fails must not leave the others waiting."""
    try:
        value, metrics = loss(scores)
    except Exception as error:
        failures.append(error)
        return _nothing(scores)
    # Every rank must reach every weight, the head's too, whatever its loss reads.
    return value * dist.get_world_size() + _nothing(scores)[0], {"loss": value, **metrics}


def _nothing(scores: Scores) -> tuple[Tensor, dict[str, Tensor]]:
    return scores.logprobs[:0].sum(), {}
