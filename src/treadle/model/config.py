"""Settings of a LoRA adapter."""

from typing import Annotated, Literal

from pydantic import Field

from treadle.types.settings import PathTo, Settings

Target = Literal[
    "attention",
    "mlp",
    "experts",
    "q_proj",
    "k_proj",
    "v_proj",
    "o_proj",
    "gate_proj",
    "up_proj",
    "down_proj",
    "lm_head",
    "delta_out",
]
TARGET_GROUPS = {"attention": ("q_proj", "k_proj", "v_proj", "o_proj"), "mlp": ("gate_proj", "up_proj", "down_proj")}


class LoraConfig(Settings):
    """Which weights train."""

    rank: int = Field(16, ge=0)
    """The adapter's rank. 0 trains every weight instead."""
    alpha: float | None = Field(None, gt=0)
    """The update is scaled by alpha / rank. The default is the rank, for a scale of 1."""
    targets: tuple[Target, ...] = Field(("attention", "mlp"), min_length=1)
    """The layers to adapt: `attention`, `mlp` (dense layers and shared experts), `experts`, `lm_head`, `delta_out`
    (the output of gated delta layers), or single projections such as `q_proj`. A router is never adapted."""

    init: Annotated[str | None, PathTo.ADAPTER] = None
    """An adapter to start from: a PEFT folder, a run or one of its checkpoints. `rank`, `alpha` and `targets` are read
    from it."""

    def modules(self) -> set[str]:
        return {module for target in self.targets for module in TARGET_GROUPS.get(target, (target,))}


def target_of(module: str) -> str:
    """What `lora.targets` calls the layer with this checkpoint name."""
    return "experts" if ".experts" in module else module.rpartition(".")[2]
