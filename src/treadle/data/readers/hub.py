"""Reads one split of a Hugging Face data set, through `datasets`. Import it only when needed."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import datasets
import pyarrow.compute as pc
from filelock import FileLock
from huggingface_hub import HfApi, errors, hf_hub_download, snapshot_download

from treadle.data.pins import Pin
from treadle.data.readers.arrow_rows import read_arrow, read_batches
from treadle.data.readers.layouts import data_files
from treadle.data.rows import Records
from treadle.errors import TreadleError, suggest

log = logging.getLogger(__name__)

_SOURCE = re.compile(r"hf:([\w.-]+/[\w.-]+)(?:@([^:@]+))?(?::([^:@]+))?:([^:@]+)")
_FORM = "A hub data set is written hf:owner/name[@revision][:config]:split, as in hf:openai/gsm8k:main:train."
_CONVERSION = "refs/convert/parquet"
_TIMEOUT_S = 15


class _Name(NamedTuple):
    repo: str
    revision: str | None
    config: str | None
    split: str


class _Commit(NamedTuple):
    sha: str
    files: list[str]
    online: bool


def pin_of(source: str) -> Pin:
    """The commit that the source stands for now."""
    name = _parsed(source)
    revision = name.revision or "main"
    with _explained(source):
        commit = _commit(name.repo, revision)
        # Only a loading script knows what the files beside it mean, and we run no code from the hub.
        has_script = commit is not None and f"{name.repo.partition('/')[2]}.py" in commit.files
        if name.revision is None and (has_script or not (commit and commit.online)):
            conversion = _commit(name.repo, _CONVERSION)
            if conversion:
                log.info("%s has a loading script, so the hub's Parquet conversion is read.", name.repo)
                commit, revision = conversion, _CONVERSION
    if commit is None:
        raise _not_cached(source)
    if not commit.online:
        log.warning("The hub is out of reach, so %s is read from the local cache, at %s.", name.repo, commit.sha[:8])
    return Pin(source, commit.sha, converted=revision == _CONVERSION)


def read_hub(source: str, pin: Pin) -> Records:
    name = _parsed(source)
    pin = pin if pin.commit else pin_of(source)
    with _explained(source):
        if pin.converted:
            files = _converted_files(source, name, str(pin.commit))
            return (row for file, path in files.items() for row in read_arrow(path, f"hf:{name.repo}/{file}"))
        rows = _load(source, name, str(pin.commit))
        rows = _as_written(rows, partial(_load, source, name, str(pin.commit)), name.split)
    return read_batches(rows.data.to_batches(), source)


def _parsed(source: str) -> _Name:
    match = _SOURCE.fullmatch(source)
    if match is None:
        raise TreadleError(f"{source} does not name a data set and its split. {_FORM}")
    return _Name(*match.groups())


def _commit(repo: str, revision: str) -> _Commit | None:
    """The commit of a revision, from the hub or else from the local cache. None if that lacks it."""
    try:
        info = HfApi().dataset_info(repo, revision=revision, timeout=_TIMEOUT_S)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise
    except Exception:  # Offline mode, no network or a failing hub: the cache is the answer to each.
        try:
            found = snapshot_download(
                repo, repo_type="dataset", revision=revision, local_files_only=True, allow_patterns=[]
            )
        except errors.LocalEntryNotFoundError:
            return None
        folder = Path(found)
        return _Commit(folder.name, [path.relative_to(folder).as_posix() for path in folder.rglob("*.*")], False)
    with contextlib.suppress(errors.EntryNotFoundError):  # Asking for any file notes the revision in the cache.
        hf_hub_download(repo, "README.md", repo_type="dataset", revision=revision)
    return _Commit(str(info.sha), [file.rfilename for file in info.siblings or []], True)


def _load(source: str, name: _Name, commit: str, **options: Any) -> Any:
    # `datasets` would take a folder of the same name for the data set.
    path = f"hf://datasets/{name.repo}" if Path(name.repo).exists() else name.repo
    # It would also report the name, even a private one, to a counter that is not on the hub's host.
    counted = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        rows = datasets.load_dataset(path, name.config, split=name.split, revision=commit, **options)
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counted
    # Without the hub, it gives the commit that it cached last, whichever was asked for.
    if not all(commit in file["filename"] for file in rows.cache_files):
        raise TreadleError(
            f"{source} is to be read at {commit}. The hub is out of reach, and the local cache gives another commit. "
            "Try again online."
        )
    return rows


def _as_written(rows: Any, load: Callable[..., Any], split: str) -> Any:
    """The rows with their file's text, where `datasets` has made 007 a number or None a gap, say."""
    kinds = {column: kind.dtype for column, kind in rows.features.items() if isinstance(kind, datasets.Value)}
    kept: dict[str, Any] = {}
    options = {}
    if rows.info.builder_name == "csv":
        kept = dict.fromkeys(kinds, datasets.Value("string"))
        options = {"na_filter": False}
    elif rows.info.builder_name == "json":
        kept = {column: datasets.Json() for column, dtype in kinds.items() if _is_altered(rows.data[column], dtype)}
    if not kept:
        return rows
    # Offline, `datasets` cannot find what it loaded with options, so a copy is saved beside the plain rows.
    copy = Path(rows.cache_files[0]["filename"]).with_name(f"as-written-{quote(split, safe='')}")
    with FileLock(f"{copy}.lock"):
        if not (copy / "dataset_info.json").is_file():  # It is written last.
            load(features=datasets.Features({**rows.features, **kept}), **options).save_to_disk(copy)
    return datasets.load_from_disk(copy)


def _is_altered(values: Any, dtype: str) -> bool:
    """Whether a JSON column's dates became times, or its long integers lost digits."""
    if dtype == "float64":
        return (pc.max(pc.abs(values)).as_py() or 0) >= 2**53
    return dtype.startswith("timestamp")


def _converted_files(source: str, name: _Name, sha: str) -> dict[str, Path]:
    """A split's files in the hub's Parquet conversion, under CONFIG/SPLIT/. `datasets` would mix its configs."""
    commit = _commit(name.repo, sha)
    if commit is None:
        raise _not_cached(source)
    configs: dict[str, dict[str, list[str]]] = {}
    for file in data_files(commit.files):
        config, folder, _ = file.rsplit("/", 2)
        split = re.sub(r"-part\d+$", "", folder)  # A split with very many files has several folders.
        configs.setdefault(config, {}).setdefault(split, []).append(file)
    config = name.config or (next(iter(configs)) if len(configs) == 1 else "default")
    if config not in configs:
        raise TreadleError(f"{source} has no config {config!r}. {suggest(config, configs)} {_FORM}")
    splits = configs[config]
    if name.split not in splits and f"partial-{name.split}" in splits:
        raise TreadleError(
            f"The hub has converted only the start of {source}, so its later rows are missing. "
            f"To use that start, name the split partial-{name.split}."
        )
    if name.split not in splits:
        raise TreadleError(f"{source} has no split {name.split!r}. {suggest(name.split, splits)}")
    patterns = [f"{config}/{name.split}/*", f"{config}/{name.split}-part*/*"]
    folder = snapshot_download(name.repo, repo_type="dataset", revision=sha, allow_patterns=patterns)
    return {file: Path(folder, file) for file in splits[name.split]}


def _not_cached(source: str) -> TreadleError:
    return TreadleError(f"{source} is not in the local cache, and the hub is out of reach. Load it once online.")


@contextlib.contextmanager
def _explained(source: str) -> Iterator[None]:
    repo = _parsed(source).repo
    try:
        yield
    except TreadleError:
        raise
    except errors.GatedRepoError as error:
        raise TreadleError(f"{repo} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise TreadleError(
            f"The hub has no data set {repo}. Check the name; if it is private, run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        revision = _parsed(source).revision
        problem = f"no revision {revision!r}" if revision else "a loading script, and the hub has not converted it"
        raise TreadleError(f"{repo} has {problem}. Name another revision, or a file with its rows.") from error
    except (ConnectionError, errors.LocalEntryNotFoundError) as error:
        raise _not_cached(source) from error
    except Exception as error:  # Each of the library's readers fails in its own way.
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise TreadleError(f"{source} cannot be loaded: {error}{cause}\n{_FORM}") from error
