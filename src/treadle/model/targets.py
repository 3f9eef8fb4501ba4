"""Which linear layers `lora.targets` means, in the decoder and in transformers alike."""

from collections.abc import Mapping

from treadle.errors import TreadleError
from treadle.model.config import TARGET_GROUPS, LoraConfig

_MLP_PARTS = {"mlp", "ffn", "feed_forward", "shared_mlp", "mlp_block", "block_sparse_moe", "fc1", "fc2"}
_NEVER = {"experts", "router", "gate", "shared_expert_gate"}
_ALIASES = {
    "attention": {
        ("q_proj", "k_proj", "v_proj"): ("c_attn", "qkv_proj", "query_key_value", "Wqkv"),
        ("o_proj",): ("c_proj", "out_proj", "dense"),
    },
    "mlp": {
        ("gate_proj", "up_proj"): ("gate_up_proj",),
        ("up_proj",): ("c_fc", "fc1", "fc_in", "dense_h_to_4h"),
        ("down_proj",): ("c_proj", "fc2", "fc_out", "dense_4h_to_h"),
    },
}


def roles_of(name: str) -> frozenset[str]:
    """The projections that a linear layer inside a block stands for. It is adapted when all of them are targets."""
    *path, leaf = name.split(".")
    if _NEVER & {*path, leaf}:
        return frozenset()
    if name.endswith("linear_attn.out_proj"):  # Stored runs have no adapter here, so it cannot join `attention`.
        return frozenset({"delta_out"})
    group = "mlp" if _MLP_PARTS & {*path, leaf} else "attention"
    aliased = (roles for roles, names in _ALIASES[group].items() if leaf in names)
    return frozenset((leaf,) if leaf in TARGET_GROUPS[group] else next(aliased, TARGET_GROUPS[group]))


def choose_targets(roles: Mapping[str, frozenset[str]], config: LoraConfig) -> set[str]:
    chosen = {name for name, own in roles.items() if own and own <= config.modules()}
    covered = {role for name in chosen for role in roles[name]}
    for target in config.targets:
        if target not in TARGET_GROUPS and target not in covered:
            fused = next((name for name, own in roles.items() if target in own), None)
            why = f"{fused} holds {', '.join(sorted(roles[fused]))} as one" if fused else "it has no such layers"
            raise TreadleError(
                f"lora.targets has {target}, which this model cannot adapt: {why}. Use attention or mlp."
            )
    return chosen
