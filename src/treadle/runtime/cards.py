"""What Treadle needs to know of a GPU, and the cards that it can plan for without having one."""

import re
from dataclasses import dataclass, replace

from treadle.errors import TreadleError, suggest

KIB = 2**10
GIB = 2**30

SHARED_MEMORY = {
    "sm_75": 64 * KIB,
    "sm_80": 163 * KIB,
    "sm_86": 99 * KIB,
    "sm_89": 99 * KIB,
    "sm_90": 227 * KIB,
    "sm_120": 99 * KIB,
    "gfx942": 64 * KIB,
}
"""The most that one block of a kernel may use, on each architecture that the kernels are compiled for in tests."""


@dataclass(frozen=True)
class Card:
    """A GPU: its name, its memory and its architecture."""

    name: str
    memory: int
    """Bytes as the driver reports them, which is less than the number on the box."""
    arch: str
    multiprocessors: int
    shared_memory: int

    @classmethod
    def of(cls, arch: str, name: str = "", gibibytes: float = 0, multiprocessors: int = 100) -> "Card":
        return cls(name or arch, int(gibibytes * GIB), arch, multiprocessors, SHARED_MEMORY[arch])

    @property
    def before_ampere(self) -> bool:
        """Whether it is older than NVIDIA's Ampere.

        Such a card has no bfloat16 and no flash attention, and Triton leaves its tensor cores unused.
        """
        return self.arch.startswith("sm_") and int(self.arch[3:]) < 80


CARDS = {
    card.name: card
    for card in (
        Card.of("sm_75", "T4", 14.5, 40),
        Card.of("sm_89", "L4", 22.0, 58),
        Card.of("sm_80", "A100-40", 39.3, 108),
        Card.of("sm_80", "A100-80", 79.1, 108),
        Card.of("sm_90", "H100", 79.1, 132),
        Card.of("sm_90", "H200", 139.7, 132),
        Card.of("sm_89", "RTX4090", 23.5, 128),
    )
}


def find_card(name: str) -> Card:
    """A card by its name in any letter case, or one with bfloat16 and the memory given, as in `24GiB`."""
    plain = _squeezed(name)
    size = re.fullmatch(r"(\d+(?:\.\d+)?)(GIB|GB)", name.upper().replace(" ", ""))
    if size:
        unit = GIB if size[2] == "GIB" else 10**9
        if memory := int(float(size[1]) * unit):
            return replace(CARDS["A100-80"], name=f"GPU of {name}", memory=memory)
    for card in CARDS.values():
        if plain in (_squeezed(card.name), _squeezed(card.name) + "GB"):
            return card
    raise TreadleError(f"--gpu is {name!r}. {suggest(name.upper(), CARDS)} A size such as 24GiB will do too.")


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).upper()
