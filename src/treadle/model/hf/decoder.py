"""A transformers model with the decoder's interface: hidden states from a pass, then the head on those that matter."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from treadle.errors import TreadleError
from treadle.model.adapter_shape import TOWER
from treadle.model.config import LoraConfig
from treadle.model.head_products import gathered_product
from treadle.model.hf.attention import Chosen, PassAttention, attending_by_tree
from treadle.model.hf.linears import Linear, adapted, find_linears
from treadle.model.hf.tower import Placed, Tower
from treadle.model.layers.parts import Adapters
from treadle.model.protocol import Computed, Substitute, TreeBatch, TreeOutput
from treadle.model.targets import choose_targets
from treadle.ops import LowRank, Ops, Tree
from treadle.runtime.device import upload

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")


@dataclass(frozen=True, kw_only=True)
class Traits:
    """The model's shape, and the short cuts that it was seen to take correctly."""

    vocab: int
    layers: int
    width: int = 0
    experts: int = 0
    """Always 0: experts are neither adapted nor replayed here."""
    logit_scale: float = 1.0
    """Always 1: `logits` are the model's final ones."""
    head_scale: float = 1.0
    head_cap: float | None = None
    caches: bool = False
    chunks: bool = False
    """Whether several tokens at once can follow a cache."""
    pads: bool = False
    """Whether padding on the left changes nothing."""
    trees: bool = False
    """Whether a mask alone decides what a token sees, so that rows can share a prefix."""
    tree_attention: bool = False
    """Whether Treadle's attention takes the place of that mask, which is tried on a card."""
    cache_bytes: int = 0
    """For each token."""


@dataclass
class Memory:
    """Holds the model's own kind of cache from one pass to the next."""

    cache: Any = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Grid:
    """Rows of tokens, of one length."""

    tokens: Tensor
    positions: Tensor | None = None
    mask: Tensor | None = None
    """[rows, tokens so far], 0 at padding; or [1, 1, tokens, tokens], true where one token sees another."""
    attention: PassAttention | None = None
    """In place of a mask."""
    adapter: Mapping[str, LowRank] = field(default_factory=dict)
    images: Sequence[Placed] = ()
    memory: Memory | None = None


class HfModel(nn.Module):
    """A `LanguageModel` that transformers runs, with its own kind of cache."""

    def __init__(self, model: Any, vocab: int, tower: Tower | None) -> None:
        super().__init__()
        # Never in training mode: dropout would make a row's score differ from the sampler's, and from itself.
        self.model = model.eval().requires_grad_(False)
        self.tower = tower
        self.ops = Ops()
        self.device = model.device
        self.dtype = model.dtype
        names = {module: name for name, module in model.named_modules()}
        language = model.get_decoder() if tower else model
        head = model.get_output_embeddings()
        lists = [module for module in language.modules() if isinstance(module, nn.ModuleList)]
        if not lists or not isinstance(head, nn.Linear):
            raise TreadleError(f"{type(model).__name__} is not a stack of layers under a linear head.")
        self._blocks = names[max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()))]
        self.head = Linear(names[head], head, frozenset({"lm_head"}))
        self.linears = {linear.name: linear for linear in (*find_linears(model, self._blocks), self.head)}
        own = {*language.parameters(), *head.parameters()}
        self._frozen = {name for name, parameter in model.named_parameters() if parameter not in own}
        self._arguments = set(inspect.signature(model.forward).parameters)
        self._attention_ops: Chosen = {}
        self.arch = Traits(vocab=vocab, layers=len(self.layers), width=head.in_features)

    @property
    def layers(self) -> nn.ModuleList:
        return self.model.get_submodule(self._blocks)

    def trainable(self) -> dict[str, nn.Parameter]:
        """The language model's weights, as transformers names them. A vision tower is not among them."""
        return {name: weight for name, weight in self.model.named_parameters() if name not in self._frozen}

    @property
    def shares_prefixes(self) -> bool:
        return self.arch.trees

    def holds_prefixes(self, longest_row: int) -> bool:
        return False

    def checkpoint_views(self, of: Substitute = Tensor.detach) -> dict[str, Tensor]:
        return {name: of(parameter) for name, parameter in self.trainable().items()}

    def adaptable(self) -> list[Linear]:
        return list(self.linears.values())

    def targeted(self, config: LoraConfig) -> set[str]:
        return choose_targets({name: linear.roles for name, linear in self.linears.items()}, config)

    def untie_head(self) -> None:
        self.head.module.weight = nn.Parameter(self.head.weight.clone(), requires_grad=False)

    def prepare(self) -> None:
        """transformers keeps its weights in one form."""

    def run_tree(self, batch: TreeBatch) -> TreeOutput:
        tokens = batch.tokens
        paths = batch.paths
        if not self.arch.trees:  # Padded on the right, where no token of a causal model sees it.
            tokens = np.zeros((len(paths), max(map(len, paths))), np.int64)
            paths = [index * tokens.shape[1] + np.arange(len(path)) for index, path in enumerate(paths)]
            tokens.flat[np.concatenate(paths)] = batch.tokens[np.concatenate(batch.paths)]
        images = [
            Placed(image, np.where(at < len(path), path.take(at, mode="clip"), -1))
            for row, path in zip(batch.rows, paths, strict=True)
            if row.images and self.tower
            for image, at in zip(row.images, self.tower.chat.locate_images(row.tokens, row.images), strict=True)
        ]
        grid = Grid(tokens=upload(tokens, self.device), adapter=batch.updates, images=images)
        if self.arch.trees:
            grid = self.as_tree(grid, batch.tree, masked=not self.arch.tree_attention)
        return TreeOutput(Computed({}, self(grid, recompute=batch.recompute).flatten(0, 1)), paths)

    def as_tree(self, flat: Grid, tree: Tree, *, masked: bool) -> Grid:
        """One row that holds a tree's tokens. A mask takes the square of their number, and rules out flash kernels."""
        grid = replace(flat, tokens=flat.tokens[None], positions=upload(tree.positions, self.device)[None])
        if not masked:
            return replace(grid, attention=PassAttention(tree, self._attention_ops))
        everything = slice(0, len(tree.positions))
        return replace(grid, mask=upload(tree.visible(everything, everything, None), self.device)[None, None])

    def forward(self, grid: Grid, *, recompute: bool = False) -> Tensor:
        """What the head would read at each token: [rows, tokens, width]."""
        hidden: list[Tensor] = []

        def intercept(head: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            hidden.append(inputs[0])
            return inputs[0][:, :0]

        arguments: dict[str, Any] = {"attention_mask": grid.mask, "use_cache": grid.memory is not None}
        if "position_ids" in self._arguments and grid.positions is not None:
            arguments["position_ids"] = grid.positions
        if grid.attention:
            arguments["tree_attention"] = grid.attention
        cache_name = next((name for name in _CACHE_ARGUMENTS if name in self._arguments), "")
        if grid.memory and grid.memory.cache is not None:
            arguments[cache_name] = grid.memory.cache
        with ExitStack() as changes:
            changes.enter_context(self.head.module.register_forward_pre_hook(intercept))
            changes.enter_context(self._layers_set_for(grid))
            if grid.images:
                assert self.tower is not None
                images = [replace(image, adapter=grid.adapter) for image in grid.images]
                changes.enter_context(self.tower.showing(self.model, images))
            if recompute:
                changes.enter_context(self._recomputing(grid))
            output = self.model(input_ids=grid.tokens, **arguments)
        if grid.memory:
            grid.memory.cache = getattr(output, cache_name, None)
        return hidden[0].to(self.dtype)

    def logits(self, hidden_TD: Tensor, adapters: Adapters = ()) -> Tensor:
        arch = self.arch
        name = self.head.name
        head = self.head.module
        updates = [(rows, adapter[name]) for rows, adapter in adapters if name in adapter]
        logits = self.ops.linear(hidden_TD, self.ops.matrix(self.head.weight), head.bias, updates)  # type: ignore[arg-type]
        return self._scaled_and_capped(logits[:, : arch.vocab].float())

    def logits_of(self, ids_N: Tensor, hidden_TD: Tensor, adapters: Adapters = ()) -> Tensor:
        name = self.head.name
        head = self.head.module
        updates = [(rows, adapter[name]) for rows, adapter in adapters if name in adapter]
        logits = gathered_product(hidden_TD, ids_N, self.head.weight[ids_N], head.bias, updates)  # type: ignore[arg-type]
        return self._scaled_and_capped(logits)

    def _scaled_and_capped(self, logits: Tensor) -> Tensor:
        logits = logits * self.arch.head_scale
        cap = self.arch.head_cap
        return logits if cap is None else (logits / cap).tanh() * cap

    def logprobs(
        self, hidden_TD: Tensor, targets_T: Tensor, temperature_T: Tensor, adapter: Mapping[str, LowRank] | None
    ) -> tuple[Tensor, Tensor]:
        logits_of = partial(self.logits, adapters=[(slice(None), adapter)] if adapter else ())
        return self.ops.head_logprobs(logits_of, self.arch.vocab, hidden_TD, targets_T, 1 / temperature_T)

    def clone(self, dtype: torch.dtype | None = None) -> Self:
        """A copy of the language model. The vision tower never changes, so it is shared, with what it has encoded."""
        dtype = dtype or self.dtype
        shared = [self.tower, *(self.model.get_parameter(name) for name in self._frozen)]
        twin = copy.deepcopy(self, {id(each): each for each in shared})
        for weight in twin.trainable().values():
            if weight.dtype == self.dtype:
                weight.data = weight.data.to(dtype)
        twin.dtype = dtype
        return twin

    @contextmanager
    def _layers_set_for(self, grid: Grid) -> Iterator[None]:
        updates = {name: update for name, update in grid.adapter.items() if not TOWER.match(name)}
        with adapted(self.linears, updates), attending_by_tree(self.model) if grid.attention else nullcontext():
            yield

    @contextmanager
    def _recomputing(self, grid: Grid) -> Iterator[None]:
        def contexts() -> tuple[Any, Any]:  # The backward pass comes after the layers have been set back.
            return nullcontext(), self._layers_set_for(grid)

        for layer in self.layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, context_fn=contexts)
        try:
            yield
        finally:
            for layer in self.layers:
                del layer.forward
