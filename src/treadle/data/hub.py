"""Finds and downloads one split of a Hugging Face data set. Import it only when needed."""

import logging
import posixpath
import re
from collections.abc import Sequence, Set
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download, metadata_load, snapshot_download

from treadle.data.files import read_file
from treadle.data.layouts import check_shards, data_files, format_of, group_by_split
from treadle.data.rows import Records
from treadle.errors import TreadleError, suggest

log = logging.getLogger(__name__)

_SOURCE = re.compile(r"hf:(?P<repo>[\w.-]+/[\w.-]+)(?::(?P<config>[^:]+))?:(?P<split>[^:]+)")
_FORM = "A hub data set is written hf:owner/name[:config]:split, as in hf:openai/gsm8k:main:train."
_CONVERSION = "refs/convert/parquet"
_TIMEOUT_S = 15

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


def read_hub(source: str, expected: Set[str]) -> Records:
    match = _SOURCE.fullmatch(source)
    if match is None:
        raise TreadleError(f"{source} does not name a data set and its split. {_FORM}")
    repo = match["repo"]
    try:
        branch, files = _locate(source, repo, match["config"], match["split"])
        paths = [branch.fetch(file) for file in files]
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
    for file, path in zip(files, paths, strict=True):
        yield from read_file(path, f"hf:{repo}/{file}", expected)


def _locate(source: str, repo: str, config: str | None, split: str) -> tuple[_Branch, list[str]]:
    branch = _open_branch(repo, "main")
    card = metadata_load(branch.fetch("README.md")) if "README.md" in branch.files else None
    declared = (card or {}).get("configs") or []
    # Only a loading script knows what the files beside it mean, and we run no code from the hub.
    has_script = f"{repo.partition('/')[2]}.py" in branch.files
    readable = [] if has_script else data_files(branch.files)
    if config is None:
        config = next((str(entry["config_name"]) for entry in declared if entry.get("default")), None)
    files = []
    if declared or readable:
        configs = {str(entry["config_name"]): _declared_splits(entry, readable) for entry in declared}
        files = _choose(configs or {"default": _usual_splits(readable)}, config, split, source, branch)
    if not files and (branch.cache is None or not readable):
        log.warning("%s has no files in a readable format, so the hub's Parquet conversion is used.", source)
        branch = _open_branch(repo, _CONVERSION)
        files = _choose(_converted_configs(branch.files), config, split, source, branch)
    if not files:
        raise TreadleError(f"{source} is not in the local cache, and the hub is out of reach. Load it once online.")
    if branch.cache is not None:
        check_shards(files, f"The local cache of {source}")
    return branch, files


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


def _choose(configs: dict[str, _Splits], config: str | None, split: str, source: str, branch: _Branch) -> list[str]:
    if config is None and len(configs) > 1 and "default" not in configs:
        example = f"hf:{branch.repo}:{next(iter(configs))}:{split}"
        raise TreadleError(f"{source} has several configs ({', '.join(configs)}). Name one, as in {example}.")
    config = config or (next(iter(configs)) if len(configs) == 1 else "default")
    place = source if branch.cache is None else f"The local cache of {source}"
    if config not in configs:
        raise TreadleError(f"{place} has no config {config!r}. {suggest(config, configs)}")
    if split not in configs[config]:
        raise TreadleError(f"{place} has no split {split!r}. {suggest(split, configs[config])} {_FORM}")
    return configs[config][split]


def _declared_splits(config: dict[str, Any], files: list[str]) -> _Splits:
    """The splits of one entry of a card's `configs`."""

    def matching(patterns: Any) -> list[str]:
        paths = (posixpath.normpath(posixpath.join(config.get("data_dir", ""), glob)) for glob in _listed(patterns))
        found = (file for path in paths for file in files if _matches(file.split("/"), path.split("/")))
        return list(dict.fromkeys(found))

    if "data_files" not in config:
        return _usual_splits(matching("**"))
    entries = _listed(config["data_files"])
    if all(isinstance(entry, str) for entry in entries):
        return {"train": matching(entries)}
    return {str(entry["split"]): matching(entry["path"]) for entry in entries}


def _usual_splits(files: list[str]) -> _Splits:
    """Splits by file name. Where no name gives a split, everything is `train`."""
    splits = {split: names for split, names in group_by_split(files).items() if split is not None}
    return {split: _one_format(names) for split, names in (splits or {"train": files}).items()}


def _one_format(files: list[str]) -> list[str]:
    """Repositories often hold the same rows in two formats. The commonest is read, and Parquet wins a tie."""
    formats = [format_of(file) for file in files]
    chosen = max(formats, key=lambda kind: (formats.count(kind), kind == ".parquet"), default=None)
    return [file for file in files if format_of(file) == chosen]


def _converted_configs(files: list[str]) -> dict[str, _Splits]:
    configs: dict[str, _Splits] = {}
    for file in data_files(files):
        config, split, _ = file.rsplit("/", 2)
        configs.setdefault(config, {}).setdefault(split, []).append(file)
    return configs


def _matches(path: Sequence[str], glob: Sequence[str]) -> bool:
    """Unlike fnmatch alone, `*` stays inside one folder and `**` crosses any number."""
    if not path or not glob:
        return not path and not glob
    if glob[0] == "**":
        return len(glob) == 1 or _matches(path, glob[1:]) or _matches(path[1:], glob)
    return fnmatchcase(path[0], glob[0]) and _matches(path[1:], glob[1:])


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
