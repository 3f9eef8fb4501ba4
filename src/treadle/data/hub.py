"""Finds and downloads one split of a Hugging Face data set. Import it only when needed."""

import contextlib
import logging
import posixpath
import re
import uuid
from collections.abc import Callable, Set
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
from datasets import load_dataset
from datasets.data_files import EmptyDatasetError, get_data_patterns, resolve_pattern, sanitize_patterns
from huggingface_hub import HfApi, errors, hf_hub_download, metadata_load, snapshot_download

from treadle.data.files import read_file
from treadle.data.labels import Labels, labelled, labels_in_card
from treadle.data.layouts import check_shards, data_files, format_of, group_by_split
from treadle.data.rows import Records
from treadle.errors import TreadleError, suggest

log = logging.getLogger(__name__)

_SOURCE = re.compile(r"hf:(?P<repo>[\w.-]+/[\w.-]+)(?::(?P<config>[^:]+))?:(?P<split>[^:]+)")
_FORM = "A hub data set is written hf:owner/name[:config]:split, as in hf:openai/gsm8k:main:train."
_CONVERSION = "refs/convert/parquet"
_TIMEOUT_S = 15
_NOT_FOR_READERS = ("config_name", "data_files", "data_dir", "default", "description", "features", "version")
_BUILDERS = dict.fromkeys((".jsonl", ".ndjson", ".json"), "json") | {".csv": "csv", ".tsv": "csv"}
_BUILDERS |= {".parquet": "parquet", ".arrow": "arrow"}
_PACKED = re.compile(r"\.(jsonl?|ndjson|csv|tsv)\.(zip|zst|zstd|xz|bz2|lz4)$")

_Splits = dict[str, list[str]]


@dataclass(frozen=True)
class _Branch:
    """The files of one branch of a data set, on the hub or else in the local cache."""

    repo: str
    revision: str
    files: list[str]
    cache: Path | None = None

    def fetch(self, file: str) -> Path:
        if self.cache is not None:
            return self.cache / file
        return Path(hf_hub_download(self.repo, file, repo_type="dataset", revision=self.revision))


@dataclass(frozen=True)
class _Split:
    branch: _Branch
    files: list[str]
    labels: Labels
    options: dict[str, Any]
    """What the card tells the reader, such as a CSV's separator or the field of a JSON file that holds the rows."""


def read_hub(source: str, expected: Set[str]) -> Records:
    match = _SOURCE.fullmatch(source)
    if match is None:
        raise TreadleError(f"{source} does not name a data set and its split. {_FORM}")
    repo = match["repo"]
    try:
        split = _locate(source, repo, match["config"], match["split"])
        paths = [split.branch.fetch(file) for file in split.files]
    except TreadleError:
        raise
    except errors.GatedRepoError as error:
        raise TreadleError(f"{repo} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise TreadleError(
            f"The hub has no data set {repo}. Check the name; if it is private, run `hf auth login`."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise TreadleError(
            f"{source} has no files in a readable format, and the hub has not converted it to Parquet. "
            "Save it as JSON lines or Parquet and name that file."
        ) from error
    except Exception as error:  # The client's HTTP library, and so its errors, differ between versions.
        raise TreadleError(
            f"{source} could not be fetched ({type(error).__name__}: {error}). Try again, or download its files "
            "and name those."
        ) from error
    if split.options:
        yield from _built(source, paths, split)
        return
    for file, path in zip(split.files, paths, strict=True):
        for row, where in read_file(path, f"hf:{repo}/{file}", expected):
            yield labelled(row, split.labels), where


def _built(source: str, paths: list[Path], split: _Split) -> Records:
    """Only `datasets` knows what a card's options for its readers mean."""
    extension = format_of(split.files[0])
    options = ({"sep": "\t"} if extension == ".tsv" else {}) | split.options
    try:
        rows = load_dataset(_BUILDERS[str(extension)], data_files=[*map(str, paths)], split="train", **options)
    except Exception as error:  # Each reader fails in its own way.
        raise TreadleError(f"{source} cannot be read with its card's options {split.options}: {error}") from error
    for number, row in enumerate(rows, 1):
        present = {column: value for column, value in row.items() if value is not None}
        yield labelled(present, split.labels), f"{source}, row {number}"


def _locate(source: str, repo: str, config: str | None, split: str) -> _Split:
    branch = _open_branch(repo, "main")
    card = metadata_load(branch.fetch("README.md")) if "README.md" in branch.files else None
    declared = (card or {}).get("configs") or []
    # Only a loading script knows what the files beside it mean, and we run no code from the hub.
    has_script = f"{repo.partition('/')[2]}.py" in branch.files
    readable = [] if has_script else data_files(branch.files)
    if config is None:
        config = next((str(entry["config_name"]) for entry in declared if entry.get("default")), None)
    files, labels, options = [], {}, {}
    if declared or readable:
        configs = {str(entry["config_name"]): entry for entry in declared} or {"default": {}}
        files = _choose(configs, config, split, source, branch, partial(_splits, branch.files if readable else []))
        chosen = config or ("default" if "default" in configs else next(iter(configs)))
        labels = dict(labels_in_card(card or {}, chosen))
        options = {key: value for key, value in configs[chosen].items() if key not in _NOT_FOR_READERS}
    if not files and (branch.cache is None or not readable):
        log.warning("%s has no files in a readable format, so the hub's Parquet conversion is used.", source)
        branch = _open_branch(repo, _CONVERSION)
        files, options = _choose(_converted_configs(branch.files), config, split, source, branch, dict), {}
        if any("/partial-" in file for file in files):
            log.warning("The hub has converted only the start of %s, so its later rows are missing.", source)
    if not files:
        raise TreadleError(f"{source} is not in the local cache, and the hub is out of reach. Load it once online.")
    if branch.cache is not None:
        check_shards(files, f"The local cache of {source}")
    return _Split(branch, files, labels, options)


def _open_branch(repo: str, revision: str) -> _Branch:
    try:
        info = HfApi().dataset_info(repo, revision=revision, timeout=_TIMEOUT_S)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise
    except Exception as error:  # Offline mode, no network or a failing hub: the cache is the answer to each.
        reason = type(error).__name__
        branch = _cached_branch(repo, revision)
        if branch is None and _cached_branch(repo, _CONVERSION):
            return _Branch(repo, revision, [])  # It was read from its conversion, so nothing else was cached.
        if branch is None:
            raise TreadleError(
                f"{repo} is not in the local cache, and the hub is out of reach ({reason}). Load it once online."
            ) from error
        log.warning("The hub is out of reach (%s), so %s is read from the local cache.", reason, repo)
        return branch
    return _Branch(repo, revision, [file.rfilename for file in info.siblings or []])


def _cached_branch(repo: str, revision: str) -> _Branch | None:
    try:
        folder = snapshot_download(
            repo, repo_type="dataset", revision=revision, local_files_only=True, allow_patterns=[]
        )
    except errors.LocalEntryNotFoundError:
        return None
    cache = Path(folder)
    files = [path.relative_to(cache).as_posix() for path in cache.rglob("*") if path.is_file()]
    return _Branch(repo, revision, files, cache)


def _choose(
    configs: dict[str, Any],
    config: str | None,
    split: str,
    source: str,
    branch: _Branch,
    splits_of: Callable[[Any], _Splits],
) -> list[str]:
    if config is None and len(configs) > 1 and "default" not in configs:
        example = f"hf:{branch.repo}:{next(iter(configs))}:{split}"
        raise TreadleError(f"{source} has several configs ({', '.join(configs)}). Name one, as in {example}.")
    config = config or (next(iter(configs)) if len(configs) == 1 else "default")
    place = source if branch.cache is None else f"The local cache of {source}"
    if config not in configs:
        raise TreadleError(f"{place} has no config {config!r}. {suggest(config, configs)}")
    if split not in (splits := splits_of(configs[config])):
        raise TreadleError(f"{place} has no split {split!r}. {suggest(split, splits)} {_FORM}")
    return splits[split]


def _splits(files: list[str], config: dict[str, Any]) -> _Splits:
    """The splits of one entry of a card's `configs`, by the rules of `datasets` itself.

    It looks at empty stand-ins of the files, so that it works from the cache too and calls nobody. The rows stay ours
    to read, since it would unify their types.
    """
    memory, root, splits = fsspec.filesystem("memory"), f"/{uuid.uuid4().hex}/", {}
    memory.pipe(dict.fromkeys((root + file for file in (".keep", *files)), b""))
    base = "memory://" + posixpath.normpath(root + config.get("data_dir", ""))
    try:
        declared = config.get("data_files")
        for split, globs in (sanitize_patterns(declared) if declared else get_data_patterns(base)).items():
            found: list[str] = []
            for glob in globs:
                if "::" not in base + glob:  # That would chain another file system, of the card's choosing.
                    with contextlib.suppress(FileNotFoundError):
                        matches = resolve_pattern(f"{base}/{posixpath.normpath(glob)}", base)
                        found += sorted(match.partition(root)[2] for match in matches)
            splits[str(split)] = _readable(list(dict.fromkeys(found)), every_format=bool(declared))
    except EmptyDatasetError:
        return {"train": []}
    finally:
        memory.rm(root, recursive=True)
    # `datasets` stops at the first kind of name that it finds. A split that only another kind gives is offered too.
    inside = (file for file in data_files(files) if f"memory://{root}{file}".startswith(base + "/"))
    named = {} if declared else group_by_split(inside)
    return {split: _one_format(names) for split, names in named.items() if split} | splits


def _readable(files: list[str], every_format: bool) -> list[str]:
    """None of them, if some hold rows in a packed form that we do not read. Part of a split would pass for all."""
    if any(_PACKED.search(file.lower()) for file in files if not format_of(file)):
        return []
    readable = [file for file in files if data_files([file])]
    return readable if every_format else _one_format(readable)


def _one_format(files: list[str]) -> list[str]:
    """Repositories often hold the same rows in two formats. The commonest is read, and Parquet wins a tie."""
    formats = [format_of(file) for file in files]
    chosen = max(formats, key=lambda kind: (formats.count(kind), kind == ".parquet"), default=None)
    return [file for file in files if format_of(file) == chosen]


def _converted_configs(files: list[str]) -> dict[str, _Splits]:
    configs: dict[str, _Splits] = {}
    for file in data_files(files):
        config, folder, _ = file.rsplit("/", 2)
        split = re.sub(r"^partial-|-part\d+$", "", folder)  # A split that is very large, or has very many files.
        configs.setdefault(config, {}).setdefault(split, []).append(file)
    return configs
