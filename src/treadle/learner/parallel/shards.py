"""A model's weights across ranks: sharded by FSDP2, and gathered or scattered under their checkpoint names."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from treadle.chat import Chat
from treadle.learner.parallel.dims import ParallelDims
from treadle.model.checkpoint import ModelFiles
from treadle.model.hf.loading import load_wrapped
from treadle.model.loading import decoder_to_fill, why_transformers
from treadle.model.protocol import LanguageModel, Substitute
from treadle.model.weights import check_complete, fill


def local(tensor: Tensor) -> Tensor:
    """This rank's part. A tensor that is not sharded is whole on every rank."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


class Layout:
    """Where each named tensor lies in the parameters. With it, no rank ever holds more than one parameter whole."""

    def __init__(self, views: Callable[[Substitute], dict[str, Tensor]]) -> None:
        blanks: dict[Tensor, Tensor] = {}
        self.views = views(lambda p: blanks.setdefault(p, torch.empty(p.shape, device="meta")))
        owners = {blank: parameter for parameter, blank in blanks.items()}
        self.names: dict[Tensor, list[str]] = defaultdict(list)
        for name, view in self.views.items():
            self.names[owners[view if view._base is None else view._base]].append(name)

    def gather(self, parameter: Tensor, part: Tensor) -> Iterator[tuple[str, Tensor]]:
        """`part` is this rank's share of the parameter, or of a tensor like it. Every rank must call."""
        if isinstance(parameter, DTensor):
            placed = parameter.device_mesh, parameter.placements
            part = DTensor.from_local(part, *placed, shape=parameter.shape, stride=parameter.stride()).full_tensor()
        return self._named(parameter, part.contiguous())

    @torch.no_grad()
    def scatter(self, tensors: Mapping[str, Tensor], part_of: Substitute, source: str) -> None:
        """Fills this rank's shares. Each rank reads `tensors` for itself."""
        check_complete(self.views, tensors, source)
        for parameter in self.names:
            part = part_of(parameter)
            whole = torch.empty(parameter.shape, dtype=part.dtype)
            for name, view in self._named(parameter, whole):
                view.copy_(tensors[name])
            if isinstance(parameter, DTensor):
                mesh = parameter.device_mesh
                whole = whole[-(-len(whole) // mesh.size()) * mesh.get_local_rank() :][: len(part)]
            part.copy_(whole)

    def _named(self, parameter: Tensor, whole: Tensor) -> Iterator[tuple[str, Tensor]]:
        for name in self.names[parameter]:
            view = self.views[name]
            yield name, whole.as_strided(view.shape, view.stride(), whole.storage_offset() + view.storage_offset())


def load_sharded(
    chat: Chat, dims: ParallelDims, device: torch.device, dtype: torch.dtype, *, masters: bool, exact: bool
) -> LanguageModel:
    """It computes in `dtype`. With `masters`, the shards and their gradients are float32."""
    stored = torch.float32 if masters else dtype
    if why_transformers(chat):  # transformers loads it whole into the host's memory, and sharding moves it on.
        wrapped = load_wrapped(chat, torch.device("cpu"), stored)
        wrapped.device, wrapped.dtype = device, dtype
        dims.apply(wrapped)
        return wrapped
    decoder = decoder_to_fill(chat, device, dtype, exact=exact).to(stored)
    dims.apply(decoder)
    decoder.materialize(device)
    files, constants = ModelFiles(chat.model), decoder.constants()
    layout = Layout(lambda of: files.laid_out(decoder.checkpoint_views(of), decoder.arch))
    tensors = dict(files.tensors(decoder.arch, layout.views | constants))
    fill(constants, [(name, tensors.pop(name)) for name in constants if name in tensors], chat.model)
    layout.scatter(tensors, local, chat.model)
    return decoder
