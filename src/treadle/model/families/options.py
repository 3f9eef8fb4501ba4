"""A config.json as transformers reads it, and the options in it that nothing reads."""

import re
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError

_NO_ARITHMETIC = re.compile(
    r"^_|^(is|transformers|unsloth)|version|token_id|dtype|auto_map|dropout|pdrop|cache|name|attn_implementation"
    r"|pretraining_tp|max_window_layers|checkpointing|max_length|^init|_loss|^do_sample|^temperature|^top_[kp]$"
    # Published configs repeat, in other words, what the options that are read say.
    r"|^(mtp|block|conv|mamba)_|^(ep_size|experts_per_token|num_heads|full_attention_interval|sliding_window_pattern)$"
    r"|^(global_head_dim|num_global_key_value_heads|interpolate_factor|aux_loss_alpha|seq_aux|tie_\w+)$"
    r"|^intermediate_size$"
)
_AS_COMPUTED = {
    "attn_output_gate": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "normalization_function": "rmsnorm",
    "use_pos_enc": True,
}
_READ_THOUGH_UNDECLARED = {"head_dim", "partial_rotary_factor", "per_layer_config", "quantization_config"}


def load_config(folder: Path) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Config validation raises several unrelated types.
        raise TreadleError(f"{folder / 'config.json'} is not a valid config: {error}") from error


def drop_foreign_options(config: Any) -> tuple[str, ...]:
    """transformers keeps the options of other families, but does not act on them. Returns those that might matter."""
    known = {*type(config)().to_dict(), *config.attribute_map, *_READ_THOUGH_UNDECLARED}
    foreign = {key: value for key, value in config.to_dict().items() if key not in known}
    for key in foreign.keys() & vars(config).keys():
        delattr(config, key)
    return tuple(
        key
        for key, value in foreign.items()
        if (value != _AS_COMPUTED[key] if key in _AS_COMPUTED else value) and not _NO_ARITHMETIC.search(key)
    )


def first_of(config: Any, *names: str, default: Any = None) -> Any:
    """Families spell one option in several ways."""
    return next((value for name in names if (value := getattr(config, name, None)) is not None), default)
