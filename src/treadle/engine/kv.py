"""The memory behind the pages."""

import numpy as np
import torch
from torch import Tensor

from treadle.device import free_memory
from treadle.engine.config import EngineConfig
from treadle.engine.pages import PAGE_TOKENS, pages_for
from treadle.model.decoder import Decoder

DEFAULT_SHARE = 0.25


class KvStore:
    """Keys and values as [layers, 2, slots, kv heads, head width], allocated on first use."""

    def __init__(self, decoder: Decoder, config: EngineConfig, context: int) -> None:
        arch = decoder.arch
        self._device, self._dtype = decoder.device, decoder.dtype
        self.page_bytes = arch.layers * 2 * PAGE_TOKENS * arch.kv_heads * arch.head_width * self._dtype.itemsize
        budget = config.cache_mb * 2**20 if config.cache_mb else free_memory(self._device) * DEFAULT_SHARE
        self.pages = min(int(budget // self.page_bytes), config.max_sequences * pages_for(context))
        self._shape = (arch.layers, 2, self.pages * PAGE_TOKENS, arch.kv_heads, arch.head_width)
        self._tensor: Tensor | None = None

    @property
    def tensor(self) -> Tensor:
        if self._tensor is None:
            # Zeroed, because padded reads multiply by 0 and garbage may be NaN. numpy's zeros are the system's,
            # which take no memory until they are written to.
            if self._device.type == "cpu":
                raw = torch.from_numpy(np.zeros(self.pages * self.page_bytes, np.uint8))
                self._tensor = raw.view(self._dtype).view(self._shape)
            else:
                self._tensor = torch.zeros(self._shape, dtype=self._dtype, device=self._device)
        return self._tensor

    def copy_slots(self, source: int, target: int, count: int) -> None:
        if source != target:
            self.tensor[:, :, target : target + count] = self.tensor[:, :, source : source + count]

    def release(self) -> None:
        self._tensor = None
