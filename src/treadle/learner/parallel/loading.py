"""Loads a model so that each rank reads and holds only its own shards."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from treadle.chat import Chat
from treadle.learner.parallel.dims import ParallelDims
from treadle.learner.parallel.shards import Layout, first_row, local, reshard
from treadle.model.decoder import Decoder
from treadle.model.files.checkpoint import ModelFiles
from treadle.model.files.weights import check_fit, check_none_missing
from treadle.model.hf.decoder import HfModel
from treadle.model.hf.loading import wrap
from treadle.model.hf.pretrained import replacing_weights
from treadle.model.hf.probing import probe
from treadle.model.loading import decoder_to_fill

FINGERPRINT = 4096


def empty_shards(
    chat: Chat, dims: ParallelDims, device: torch.device, dtype: torch.dtype, stored: torch.dtype, exact: bool
) -> Decoder:
    """A sharded decoder with no memory yet. It computes in `dtype`, and its shards and gradients are in `stored`."""
    decoder = decoder_to_fill(chat, device, dtype, exact=exact).to(stored)
    dims.apply(decoder)
    decoder.device = device
    return decoder


def fill_shards(decoder: Decoder, chat: Chat, dims: ParallelDims) -> None:
    files = ModelFiles(chat.model)
    constants = decoder.materialize(decoder.device).constants()
    layout = Layout(lambda of: files.laid_out(decoder.checkpoint_views(of), decoder.arch), decoder, dims)
    views = layout.views | constants
    missing = set(views)
    for name, tensor in files.tensors(decoder.arch, views):  # A file is mapped, so only what is copied is read.
        check_fit(views, name, tensor, chat.model)
        missing.discard(name)
        if name in constants:
            constants[name].copy_(tensor)
        else:
            layout.fill(name, local, tensor.narrow)
    check_none_missing(missing, chat.model)


def load_wrapped_shards(
    chat: Chat, dims: ParallelDims, device: torch.device, dtype: torch.dtype, stored: torch.dtype, trains: bool
) -> HfModel:
    """Loads this rank's shards of a model that transformers runs.

    Only transformers knows how its files become weights. So it makes each in turn, and a share of that is kept.
    """
    rank = dist.get_rank() % dims.shard
    shares: dict[int, Tensor] = {}

    def keep_share(weight: Tensor) -> Tensor:
        share = weight[first_row(len(weight), rank, dims.shard) : first_row(len(weight), rank + 1, dims.shard)]
        # transformers compares the head with the embedding, to tell whether they are tied.
        stand_in = weight.flatten()[:FINGERPRINT].sum().expand(weight.shape)
        shares[stand_in.data_ptr()] = share.to(device, copy=True)
        return stand_in

    with replacing_weights(keep_share):
        wrapped = wrap(chat, torch.device("cpu"), stored)
    by_name = {name: shares.pop(weight.data_ptr()) for name, weight in wrapped.named_parameters()}
    blanks = {p: nn.Parameter(p.new_empty(p.shape, device="meta"), requires_grad=False) for p in wrapped.parameters()}
    for module in wrapped.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, blanks[weight])
    wrapped.device = device
    wrapped.dtype = dtype
    dims.apply(wrapped)
    wrapped._apply(lambda each: torch.empty_like(each, device=device) if each.is_meta else each.to(device))
    for name, weight in wrapped.named_parameters():
        local(weight).copy_(by_name.pop(name))
    for weight in wrapped.trainable().values():  # FSDP notes which weights train at its first pass.
        weight.requires_grad_(trains)
    wrapped.arch = probe(wrapped)
    reshard(wrapped)
    return wrapped
