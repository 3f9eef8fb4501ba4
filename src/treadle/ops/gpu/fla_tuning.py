"""Shortens fla's autotuning, which would compile and time over a hundred configurations at a cold start."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from triton import Config
from triton.runtime.autotuner import Autotuner

MODULES = "fla.ops.gated_delta_rule.", "fla.ops.common.", "fla.ops.utils.cumsum", "fla.modules.norm.l2norm"
MOST_CONFIGS = 3
WARPS = 4
"""Triton's default."""
STAGES = 2
"""The shortest pipeline, which needs the least shared memory."""


class Shortlist:
    """Prunes a kernel's configurations to a few sizes of tile, from the smallest to the largest.

    fla's own pruning comes first: it leaves out those that are wrong on some cards.
    """

    def __init__(self, prune: Callable[..., list[Config]] | None) -> None:
        self._prune = prune

    def __call__(self, configs: list[Config], *arguments: Any, **options: Any) -> list[Config]:
        allowed = self._prune(configs, *arguments, **options) if self._prune else configs
        by_tile: dict[tuple[int, ...], Config] = {}
        for config in sorted(allowed, key=_distance_from_usual):
            by_tile.setdefault(tuple(config.kwargs.values()), config)
        tiles = sorted(by_tile)
        places = {place * (len(tiles) - 1) // (MOST_CONFIGS - 1) for place in range(MOST_CONFIGS)}
        return [by_tile[tiles[place]] for place in sorted(places)]


def shorten_tuning() -> None:
    for tuner in tuners():
        if not isinstance(tuner.early_config_prune, Shortlist):
            tuner.early_config_prune = Shortlist(tuner.early_config_prune)


def tuners() -> Iterator[Autotuner]:
    """The autotuners in the modules that the gated delta rule is made from."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(MODULES)]
    for kernel in (value for module in modules for value in vars(module).values()):
        while hasattr(kernel, "fn") and not isinstance(kernel, Autotuner):  # Its decorators wrap one another.
            kernel = kernel.fn
        if isinstance(kernel, Autotuner):
            yield kernel


def _distance_from_usual(config: Config) -> tuple[int, int]:
    return abs(config.num_warps - WARPS), abs(config.num_stages - STAGES)
