"""A checkpoint's `seal.json`: the checksums of its files, and which prompts its weights have been trained on."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from treadle.errors import check_format
from treadle.model.files.policy_files import MANIFEST, OPTIMIZER, WEIGHTS, file_fault, files_of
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
    sums = _checksums(checkpoint, sorted(path for path in checkpoint.rglob("*") if path.is_file()))
    (checkpoint / SEAL).write_bytes(msgspec.json.encode(Seal(FORMAT, sums, progress)))


def read_seal(checkpoint: Path, step: int | None) -> Seal | None:
    """None if it is lost, or is another step's. The first release wrote none."""
    try:
        data = (checkpoint / SEAL).read_bytes()
        check_format(checkpoint / SEAL, msgspec.json.decode(data, type=_Versioned).format, FORMAT)
        seal = msgspec.json.decode(data, type=Seal)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    return seal if step in (None, seal.progress.step) else None


def checkpoint_fault(checkpoint: Path, step: int, *, optimizer: bool) -> str | None:
    seal = read_seal(checkpoint, step)
    kinds = WEIGHTS, *[OPTIMIZER] * optimizer
    sealed = [
        checkpoint / name
        for name in (seal.sha256 if seal else ())
        if name.startswith(tuple(Path(k).stem for k in kinds))
    ]
    paths = [
        *dict.fromkeys(
            [checkpoint / MANIFEST, *sealed, *(path for kind in kinds for path in files_of(checkpoint, kind))]
        )
    ]
    for path in paths:
        if fault := file_fault(path):
            return f"{path} {fault}"
    other = None if seal else read_seal(checkpoint, None)
    for name, found in _checksums(checkpoint, paths if seal or other else []).items():
        if other and name == MANIFEST and other.sha256.get(name) == found:
            return f"{checkpoint} holds the files of step {other.progress.step}"
        if seal and seal.sha256.get(name) != found:
            return f"{checkpoint / name} is not the file that was saved"
    return None


def _checksums(checkpoint: Path, paths: list[Path]) -> dict[str, str]:
    with ThreadPoolExecutor() as threads:
        return dict(
            zip((p.relative_to(checkpoint).as_posix() for p in paths), threads.map(checksum, paths), strict=True)
        )
