"""The Learner that runs in this process."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from treadle.device import (
    explain_out_of_memory,
    free_memory,
    make_current,
    on_device_thread,
    repeatable_sums,
    total_memory,
)
from treadle.errors import TreadleError, suggest
from treadle.learner.activations import kept_by_layer, kept_by_model, kept_by_wrapped_layer
from treadle.learner.checks import check_rows
from treadle.learner.config import LearnerConfig
from treadle.learner.packing import Pack, pack_apart, pack_rows
from treadle.learner.policy import Policy
from treadle.learner.saving import load_policy, save_policy
from treadle.learner.scoring import score_pack
from treadle.model.config import LoraConfig
from treadle.model.loading import Model
from treadle.model.policy_files import read_manifest
from treadle.model.routes import RouteCounts, routing_metrics
from treadle.model.weights import AnyDecoder
from treadle.model.wrapped.decoder import Traits, Wrapped
from treadle.types import DEFAULT_ADAPTER, AdamStep, Loss, PassResult, Row, Weights

# A CPU's matrix products are at full speed by about a thousand rows, so a larger batch would only take memory.
MOST_TOKENS = {"cpu": 1280, "cuda": 8192}


class LocalLearner:
    """Trains `lora` as the default adapter, and any others that are added. The model itself is left unchanged."""

    def __init__(
        self,
        model: Model,
        lora: LoraConfig | None = None,
        config: LearnerConfig | None = None,
        *,
        seed: int = 0,
        value_head: bool = False,
    ) -> None:
        self._base, self._config = model.decoder, config or LearnerConfig()
        self._chat = model.chat
        self._policies: dict[str, Policy] = {}
        self.add_adapter(DEFAULT_ADAPTER, lora or LoraConfig(), seed=seed, value_head=value_head)

    @on_device_thread
    def add_adapter(self, name: str, lora: LoraConfig, *, seed: int = 0, value_head: bool = False) -> None:
        if name in self._policies:
            raise TreadleError(f"There already is an adapter called {name!r}.")
        with explain_out_of_memory("making the trainable weights", "Set lora.rank to a small number, such as 16."):
            self._policies[name] = self._new_policy(lora, seed, value_head)

    def remove_adapter(self, name: str) -> None:
        self._policy(name)
        del self._policies[name]

    def forward(self, rows: Sequence[Row], *, adapter: str | None = DEFAULT_ADAPTER) -> PassResult:
        return self._run(rows, None if adapter is None else self._policy(adapter), None)

    def forward_backward(self, rows: Sequence[Row], loss: Loss, *, adapter: str = DEFAULT_ADAPTER) -> PassResult:
        return self._run(rows, self._policy(adapter), loss)

    @on_device_thread
    def optim_step(self, step: AdamStep, *, adapter: str = DEFAULT_ADAPTER) -> float:
        with explain_out_of_memory("updating the weights", "Lower lora.rank or engine.cache_mb."):
            return self._policy(adapter).optimizer.step(step)

    def publish(self, version: int | None = None, *, adapter: str = DEFAULT_ADAPTER) -> Weights:
        policy = self._policy(adapter)
        return Weights(
            tensors=policy.views(),
            version=policy.optimizer.steps if version is None else version,
            lora_alpha=policy.adapter.alpha if policy.adapter else None,
            adapter=adapter,
        )

    @on_device_thread
    def save(self, folder: str | Path, *, adapter: str = DEFAULT_ADAPTER) -> None:
        save_policy(self._policy(adapter), Path(folder))

    @on_device_thread
    def load(self, folder: str | Path, *, adapter: str = DEFAULT_ADAPTER, optimizer: bool = True) -> None:
        """Makes `adapter` the saved policy, whatever its shape was before."""
        lora, value_head, _ = read_manifest(Path(folder))
        policy = self._policies.get(adapter)
        if policy is None or (policy.lora, policy.value_head is not None) != (lora, value_head):
            policy = self._new_policy(lora, 0, value_head)
        self._restore(policy, Path(folder), optimizer)
        self._policies[adapter] = policy

    def _policy(self, name: str) -> Policy:
        if name not in self._policies:
            raise TreadleError(f"There is no adapter called {name!r}. {suggest(name, self._policies)}")
        return self._policies[name]

    def _run(self, rows: Sequence[Row], policy: Policy | None, loss: Loss | None) -> PassResult:
        check_rows(rows, self._chat)
        replays = self._config.replay_routes and self._base.arch.experts
        if policy is None or not replays:  # A reference is another policy, with its own routes.
            rows = [replace(row, routes=None) for row in rows]
        gradients = policy.optimizer.gradient_bytes_to_come() if policy and loss else 0
        budget = self._config.token_budget or default_token_budget(self._base, self._config.recompute, gradients)
        apart = isinstance(self._base, Wrapped) and not self._base.arch.trees
        packs = (pack_apart if apart else pack_rows)(rows, budget)
        result = PassResult(
            logprobs=[np.zeros(len(row.tokens), np.float32) for row in rows],
            entropy=[np.zeros(len(row.tokens), np.float32) for row in rows],
            values=[np.zeros(len(row.tokens), np.float32) for row in rows],
            metrics=Counter(),  # type: ignore[arg-type]
            routing={},
            computed_tokens=sum(len(pack.tokens) for pack in packs),
        )
        remedy = f"Lower learner.token_budget (now {budget}) or rollout.max_tokens, or set learner.recompute = true."
        with explain_out_of_memory("training", remedy):
            counts = self._run_packs(packs, rows, policy, loss, result)
        if self._base.arch.experts and counts:
            result.routing.update(routing_metrics(counts))
        return result

    def _new_policy(self, lora: LoraConfig, seed: int, value_head: bool) -> Policy:
        return Policy(self._base, lora, seed, value_head)

    def _restore(self, policy: Policy, folder: Path, optimizer: bool) -> None:
        load_policy(policy, folder, optimizer)

    def _run_packs(
        self, packs: list[Pack], rows: Sequence[Row], policy: Policy | None, loss: Loss | None, result: PassResult
    ) -> list[RouteCounts]:
        return [self._run_pack(pack, rows, policy, loss, result) for pack in packs]

    @on_device_thread
    def _run_pack(
        self, pack: Pack, rows: Sequence[Row], policy: Policy | None, loss: Loss | None, result: PassResult
    ) -> RouteCounts:
        make_current(self._base.device)
        with torch.set_grad_enabled(loss is not None):
            scores, counts = score_pack(policy or self._base, pack, rows, self._config.recompute and loss is not None)
            if loss is not None:
                value, metrics = loss(scores)
                with repeatable_sums(self._base.ops.exact):
                    value.backward()
                for name, metric in {"loss": value, **metrics}.items():
                    result.metrics[name] += float(metric.detach())
        bounds = np.cumsum([rows[index].mask.sum() for index in pack.rows])[:-1]
        outputs = (result.logprobs, scores.logprobs), (result.entropy, scores.entropy), (result.values, scores.values)
        for aligned, flat in outputs:
            if flat is None:
                continue
            for index, values in zip(pack.rows, np.split(flat.detach().cpu().numpy(), bounds), strict=True):
                aligned[index][rows[index].mask] = values
        return counts


def default_token_budget(decoder: AnyDecoder, recompute: bool, gradient_bytes: int) -> int:
    """As many tokens as are useful, if their activations fit in half of the memory that the gradients leave free."""
    arch = decoder.arch
    layer = kept_by_wrapped_layer(arch.width) if isinstance(arch, Traits) else kept_by_layer(arch)
    numbers = kept_by_model(arch.layers, arch.width, layer, recompute)
    # Packs decide the order of the gradient's sum, so an exact run must not go by what happens to be free.
    memory = total_memory(decoder.device) // 2 if decoder.ops.exact else free_memory(decoder.device) - gradient_bytes
    fitting = memory // 2 // (numbers * decoder.dtype.itemsize)
    return max(1, min(MOST_TOKENS[decoder.device.type], fitting))
