"""The Learner that runs in this process."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from treadle.errors import TreadleError, suggest
from treadle.learner.activations import NEVER, PassLimits, pass_cost
from treadle.learner.checks import check_rows
from treadle.learner.config import LearnerConfig
from treadle.learner.loss_scale import LossScale
from treadle.learner.packing import pack_apart
from treadle.learner.passes import Passes
from treadle.learner.policy import Policy
from treadle.learner.saving import load_policy, save_policy
from treadle.learner.shared_prefixes import Work, plan_work
from treadle.model.config import LoraConfig
from treadle.model.files.policy_files import read_manifest, with_saved_layers
from treadle.model.loading import Model
from treadle.runtime.device import (
    card_of,
    explain_out_of_memory,
    free_memory,
    is_out_of_memory,
    on_device_thread,
    return_memory,
    total_memory,
)
from treadle.types import DEFAULT_ADAPTER, AdamStep, Loss, PassResult, Row, Weights

log = logging.getLogger(__name__)


class LocalLearner:
    """A learner on one device.

    Trains `lora` as the default adapter, and any others that are added. The model itself is left unchanged.
    """

    def __init__(
        self,
        model: Model,
        lora: LoraConfig | None = None,
        config: LearnerConfig | None = None,
        *,
        seed: int = 0,
        value_head: bool = False,
    ) -> None:
        self._base = model.decoder
        self._config = config or LearnerConfig()
        self._chat = model.chat
        self._policies: dict[str, Policy] = {}
        self._ceiling = PassLimits(NEVER, NEVER)  # Lowered for good whenever memory runs out.
        self._counts: Counter[str] = Counter()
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
        lora = with_saved_layers(lora, Path(folder))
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
        if policy is None or loss is None:
            return self._run_within_memory(rows, policy, None).result()
        earlier = policy.optimizer.take_gradients()
        try:
            return self._run_within_range(rows, policy, loss).result()
        except BaseException:
            policy.optimizer.take_gradients()
            raise
        finally:
            on_device_thread(policy.optimizer.add_gradients)(earlier)

    def _run_within_range(self, rows: Sequence[Row], policy: Policy, loss: Loss) -> Passes:
        """Makes the passes, and in float16 makes them again at a lower loss scale if a gradient overflows."""
        if policy.loss_scale and self._base.ops.exact:  # The scale is not saved, and a resumed run must repeat.
            policy.loss_scale = LossScale()
        while True:
            passes = self._run_within_memory(rows, policy, loss)
            scale = policy.loss_scale
            if scale is None:
                return passes
            if on_device_thread(policy.optimizer.unscale)(scale.value):
                scale.passed()
                return passes
            if not scale.lower():
                return passes  # The update will refuse it.
            policy.optimizer.take_gradients()

    def _run_within_memory(self, rows: Sequence[Row], policy: Policy | None, loss: Loss | None) -> Passes:
        """Makes the passes, and makes them all again, smaller, if memory runs out."""
        limits = self._limits(policy, loss is not None).within(self._ceiling)
        scale = policy.loss_scale.value if policy and policy.loss_scale else 1.0
        longest = max((len(row.tokens) for row in rows), default=0)
        while True:
            work = self._plan(rows, limits.tokens)
            try:
                passes = self._make_passes(work, policy, rows, loss, limits.kept, scale)
                break
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
                smaller = self._smaller(limits, work, longest)
                if smaller is None:
                    raise TreadleError(self._out_of_memory(limits, longest)) from error
            if policy and loss:
                policy.optimizer.take_gradients()
            return_memory(self._base.device)
            limits = self._ceiling = smaller
            self._counts["retries"] += 1
            log.warning("Out of memory while training. Trying again with passes of %d tokens.", limits.tokens)
        if loss:
            self._counts.update(trained=passes.computed, recomputed=passes.recomputed)
        return passes

    def _limits(self, policy: Policy | None, trains: bool) -> PassLimits:
        """Limits for half of the memory that this call's gradients leave free. A sampler may need some of the rest."""
        base = self._base
        lora = policy.lora if policy else LoraConfig()
        gradients = policy.optimizer.gradient_bytes() if policy and trains else 0
        # Packs decide the order of the gradient's sum, so an exact run must not go by what happens to be free.
        memory = total_memory(base.device) // 2 if base.ops.exact else free_memory(base.device) - gradients
        ways = {"exact": base.ops.exact, "offload": self._config.offload}
        cost = pass_cost(base.arch, lora, base.device, card_of(base.device), base.dtype.itemsize, **ways)
        return cost.limits(self._config, memory // 2)

    def _plan(self, rows: Sequence[Row], budget: int) -> Work:
        if not self._base.shares_prefixes:
            return Work(pack_apart(rows, budget))
        holds = self._base.holds_prefixes(max((len(row.tokens) for row in rows), default=0))
        return plan_work(rows, budget, holds=holds, locate=self._chat.locate_images)

    def _make_passes(
        self, work: Work, policy: Policy | None, rows: Sequence[Row], loss: Loss | None, kept: int, scale: float
    ) -> Passes:
        passes = Passes(policy or self._base, rows, loss, kept, scale, self._config.offload)
        passes.run(work)
        return passes

    def _smaller(self, limits: PassLimits, work: Work, longest_row: int) -> PassLimits | None:
        return limits.smaller(work.most_tokens(), longest_row, self._config.recompute)

    def _out_of_memory(self, limits: PassLimits, longest_row: int) -> str:
        remedy = "rollout.max_tokens or rollout.max_episode_tokens"
        if limits.tokens > longest_row:
            remedy = f"learner.token_budget or {remedy}"
        if self._config.recompute is False:
            remedy += ' or set learner.recompute = "auto"'
        return (
            f"Out of memory while training on rows of up to {longest_row} tokens, in passes of {limits.tokens}. "
            f"Lower {remedy}. `treadle train --dry-run` shows what takes the memory."
        )

    def _new_policy(self, lora: LoraConfig, seed: int, value_head: bool) -> Policy:
        return Policy(self._base, lora, seed, value_head, self._chat.model)

    def _restore(self, policy: Policy, folder: Path, optimizer: bool) -> None:
        load_policy(policy, folder, optimizer)
