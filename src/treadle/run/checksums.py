"""A checkpoint's `seal.json`: the checksums of its files, and which prompts its weights have been trained on."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from treadle.errors import check_format
from treadle.model.files.policy_files import MANIFEST, OPTIMIZER, WEIGHTS, file_fault, files_of
from treadle.queue.progress import Progress
from treadle.runtime.files import checksum

FORMAT = 1
CHECKSUMS = "seal.json"


class Checksums(msgspec.Struct, frozen=True):
    format: int
    sha256: dict[str, str]
    progress: Progress


class _Versioned(msgspec.Struct):
    format: int


def write_checksums(checkpoint: Path, progress: Progress) -> None:
    sums = _checksums(checkpoint, sorted(path for path in checkpoint.rglob("*") if path.is_file()))
    (checkpoint / CHECKSUMS).write_bytes(msgspec.json.encode(Checksums(FORMAT, sums, progress)))


def read_checksums(checkpoint: Path, step: int | None) -> Checksums | None:
    """A checkpoint's checksums. None if the file is lost, or is another step's. The first release wrote none."""
    try:
        data = (checkpoint / CHECKSUMS).read_bytes()
        check_format(checkpoint / CHECKSUMS, msgspec.json.decode(data, type=_Versioned).format, FORMAT)
        recorded = msgspec.json.decode(data, type=Checksums)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    return recorded if step in (None, recorded.progress.step) else None


def checkpoint_fault(checkpoint: Path, step: int, *, optimizer: bool) -> str | None:
    """What is wrong with a checkpoint's files, if anything. With `optimizer`, its state must be whole too."""
    recorded = read_checksums(checkpoint, step)
    kinds = (WEIGHTS, OPTIMIZER) if optimizer else (WEIGHTS,)
    prefixes = tuple(Path(kind).stem for kind in kinds)
    listed = [checkpoint / name for name in recorded.sha256 if name.startswith(prefixes)] if recorded else []
    present = [path for kind in kinds for path in files_of(checkpoint, kind)]
    paths = list(dict.fromkeys([checkpoint / MANIFEST, *listed, *present]))
    for path in paths:
        if fault := file_fault(path):
            return f"{path} {fault}"
    other = None if recorded else read_checksums(checkpoint, None)
    for name, found in _checksums(checkpoint, paths if recorded or other else []).items():
        if other and name == MANIFEST and other.sha256.get(name) == found:
            return f"{checkpoint} holds the files of step {other.progress.step}"
        if recorded and recorded.sha256.get(name) != found:
            return f"{checkpoint / name} is not the file that was saved"
    return None


def _checksums(checkpoint: Path, paths: list[Path]) -> dict[str, str]:
    names = [path.relative_to(checkpoint).as_posix() for path in paths]
    with ThreadPoolExecutor() as threads:
        return dict(zip(names, threads.map(checksum, paths), strict=True))
