"""A checkpoint's `seal.json`: the checksums of its files, and which prompts its weights have been trained on."""

from pathlib import Path

import msgspec

from treadle.errors import check_format
from treadle.model.policy_files import MANIFEST, OPTIMIZER, WEIGHTS, file_fault
from treadle.queue.progress import Progress
from treadle.runtime.files import checksum

FORMAT = 1
SEAL = "seal.json"


class Seal(msgspec.Struct, frozen=True):
    format: int
    sha256: dict[str, str]
    progress: Progress


class _Versioned(msgspec.Struct):
    format: int


def write_seal(checkpoint: Path, progress: Progress) -> None:
    sums = {path.name: checksum(path) for path in sorted(checkpoint.iterdir())}
    (checkpoint / SEAL).write_bytes(msgspec.json.encode(Seal(FORMAT, sums, progress)))


def read_seal(checkpoint: Path, step: int) -> Seal | None:
    """None if it is lost, or is another step's. The first release wrote none."""
    try:
        data = (checkpoint / SEAL).read_bytes()
        check_format(checkpoint / SEAL, msgspec.json.decode(data, type=_Versioned).format, FORMAT)
        seal = msgspec.json.decode(data, type=Seal)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    return seal if seal.progress.step == step else None


def checkpoint_fault(checkpoint: Path, step: int, *, optimizer: bool) -> str | None:
    seal = read_seal(checkpoint, step)
    for name in (MANIFEST, WEIGHTS, *[OPTIMIZER] * optimizer):
        if fault := file_fault(path := checkpoint / name):
            return f"{path} {fault}"
        if seal and seal.sha256.get(name) != checksum(path):
            return f"{path} is not the file that was saved"
    return None
