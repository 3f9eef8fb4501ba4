"""Which of a checkpoint's tensors may be left unread. Any other could change what the model computes."""

import logging
import re
from collections.abc import Iterable

from treadle.errors import TreadleError
from treadle.model.adapter_shape import TOWER
from treadle.runtime.hub import model_folder, read_json

log = logging.getLogger(__name__)

OTHER_HEAD = re.compile(r"(^|\.)((v|value|reward|critic|score|classifier|classification)(_head)?|mtp)\.")
_RECOMPUTED = re.compile(
    r"\.(inv_freq|cos_cached|sin_cached|position_ids|causal_mask|embed_positions|masked_bias|(attn|attention)\.bias)$"
)
"""Tables that older versions of transformers saved."""


def leave_unread(model: str, names: Iterable[str]) -> None:
    """Names the tensors of other heads and of towers, and refuses any that belong to the language model."""
    unused = sorted(name for name in names if not _RECOMPUTED.search(name))
    if not unused:
        return
    shape = read_json(model_folder(model) / "config.json")
    layers = shape.get("num_hidden_layers", 0)
    drafting = tuple(f"model.layers.{layers + index}." for index in range(shape.get("num_nextn_predict_layers") or 0))
    for name in unused:
        is_head = OTHER_HEAD.search(name) or name.startswith(drafting)
        if not (is_head or TOWER.match(name)):
            raise TreadleError(
                f"{model} holds {name}, which has no place in the model that its config.json describes. If it is "
                "quantized, use its unquantized checkpoint. If the tensor is not needed, save the model again with "
                "transformers, which drops it."
            )
    report_unused(model, unused)


def report_unused(model: str, names: Iterable[str]) -> None:
    if unused := sorted(names):
        shown = ", ".join(unused[:4]) + (", ..." if unused[4:] else "")
        log.warning("%s holds tensors that a language model does not use, so they are left out: %s.", model, shown)
