"""The memory behind the pages."""

import torch
import torch.nn.functional as F

from treadle.chat import Chat
from treadle.device import free_memory
from treadle.engine.config import EngineConfig
from treadle.engine.pages import PAGE_TOKENS, pages_for
from treadle.model.decoder import Decoder

DEFAULT_SHARE = 0.25
GROWTH = 1.5


class KvStore:
    """Each layer's keys and values, as [2, slots, kv heads, head width]. It grows with use, up to its budget."""

    def __init__(self, decoder: Decoder, config: EngineConfig, chat: Chat) -> None:
        arch = decoder.arch
        self._empty = torch.empty(2, 0, arch.kv_heads, arch.head_width, dtype=decoder.dtype, device=decoder.device)
        self.page_bytes = arch.layers * 2 * PAGE_TOKENS * arch.kv_heads * arch.head_width * decoder.dtype.itemsize
        budget = config.cache_mb * 2**20 if config.cache_mb else free_memory(decoder.device) * DEFAULT_SHARE
        self.pages = min(int(budget // self.page_bytes), config.max_sequences * pages_for(chat.context))
        self.layers = [self._empty] * arch.layers
        self.routes = chat.routing.filler(self.pages * PAGE_TOKENS + 1) if chat.routing else None
        """The experts behind each slot's keys and values."""

    def reserve(self, slots: int) -> None:
        held = self.layers[-1].shape[1]
        if slots > held:
            size = min(pages_for(int(slots * GROWTH)), self.pages) * PAGE_TOKENS
            for index, layer in enumerate(self.layers):
                self.layers[index] = F.pad(layer, (0, 0, 0, 0, 0, size - held))

    def copy_slots(self, source: int, target: int, count: int) -> None:
        if source != target:
            self.reserve(target + count)
            if self.routes is not None:
                self.routes[target : target + count] = self.routes[source : source + count]
            for layer in self.layers:
                layer[:, target : target + count] = layer[:, source : source + count]

    def release(self) -> None:
        self.layers = [self._empty] * len(self.layers)
