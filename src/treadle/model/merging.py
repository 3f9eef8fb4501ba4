"""A model's weights with an adapter added, one parameter at a time."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from treadle.chat import Chat
from treadle.errors import TreadleError
from treadle.model.adapter_shape import PEFT_PREFIX, TOWER, layer_of
from treadle.model.files.checkpoint import ModelFiles
from treadle.model.files.placing import Places
from treadle.model.files.weights import check_complete
from treadle.model.loading import decoder_to_fill, load_model
from treadle.model.lora import Adapter
from treadle.model.peft_names import tower_layer
from treadle.types import Weights


def merged(weights: Weights, chat: Chat, quantize: str | None) -> Iterator[tuple[str, Tensor]]:
    """The base model's weights with the adapter added, in float32 and under the decoder's names."""
    assert weights.lora_alpha is not None
    host = torch.device("cpu")
    decoder = decoder_to_fill(chat, host, torch.float32, plain=True)
    if decoder.arch.scheme or quantize:  # The update belongs to the rounded weights, so it is added to those.
        whole = load_model(chat, device="cpu", dtype="float32", plain=True, quantize=quantize).decoder.clone()
        Adapter.from_peft(whole, weights.tensors, weights.lora_alpha, torch.float32).merge_into(whole)
        yield from whole.checkpoint_views().items()
        return
    decoder.device = host
    files = ModelFiles(chat.model)
    arch = decoder.arch
    adapter = Adapter.from_peft(decoder, weights.tensors, weights.lora_alpha, torch.float32)
    stored = Places(lambda of: files.laid_out(decoder.checkpoint_views(of), arch))
    mapped = dict(files.tensors(arch, stored.views | decoder.constants()))  # Nothing is read until it is used.
    check_complete(stored.views | decoder.constants(), mapped, chat.model)
    layers: dict[Tensor, object] = {layer.weight: layer for layer in decoder.adaptable()}
    own = Places(decoder.checkpoint_views)
    for parameter, names in stored.names.items():
        weight = torch.empty(parameter.shape)
        for name, view in stored.named(parameter, weight):
            view.copy_(mapped.pop(name))
        if parameter is decoder.embedding:
            yield names[0], weight
            if arch.tied and decoder.head.name in adapter.updates:  # An adapted head stops being tied.
                head = weight.clone()
                adapter.add_to(head, decoder.head)
                yield f"{decoder.head.name}.weight", head
            continue
        if parameter in layers:
            adapter.add_to(weight, layers[parameter])
        yield from own.named(parameter, weight)


def with_tower_merged(tensors: Iterable[tuple[str, Tensor]], weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """A whole model's tensors, with what the adapter has for its vision tower added."""
    waiting = {layer for layer in map(layer_of, weights.tensors) if TOWER.match(layer)}
    for name, tensor in tensors:
        layer = tower_layer(name.removesuffix(".weight"))
        if layer in waiting and weights.lora_alpha is not None:
            waiting.remove(layer)
            a, b = (weights.tensors[f"{PEFT_PREFIX}{layer}.lora_{factor}.weight"].float() for factor in "AB")
            tensor = tensor.float().addmm(b, a, alpha=weights.lora_alpha / len(a))
        yield name, tensor
    if waiting:
        raise TreadleError(f"The adapter updates {min(waiting)}, which the model does not have.")
