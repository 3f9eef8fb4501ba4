"""What file names say: which files hold data, of which split, and whether a shard is missing."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from treadle.errors import TreadleError

_FORMAT = re.compile(r"(\.(?:jsonl|ndjson|json|csv|tsv))(?:\.gz)?$|(\.(?:parquet|arrow))$")
_HIDDEN_OR_METADATA = re.compile(r"(^|/)(\.|__|(config|dataset_infos?|dataset_dict|state)\.json$)")
_SHARD = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<total>\d{5})")
_PUSHED_SHARD = re.compile(r"data/(?P<split>\w+)-\d{5}-of-\d{5}")
_SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}


def format_of(name: str) -> str | None:
    """The extension that decides how a file is read, or None when it has no such extension."""
    match = _FORMAT.search(name.lower())
    return match[1] or match[2] if match else None


def data_files(names: Iterable[str]) -> list[str]:
    """The names that can be read as data, ordered so that part2 comes before part10."""
    readable = (name for name in names if format_of(name) and not _HIDDEN_OR_METADATA.search(name))
    return sorted(readable, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))


def group_by_split(names: Iterable[str]) -> dict[str | None, list[str]]:
    """Files by the split that their paths name. Those that name none are under None."""
    splits = defaultdict(list)
    for name in names:
        splits[_split_of(name)].append(name)
    return dict(splits)


def _split_of(name: str) -> str | None:
    if pushed := _PUSHED_SHARD.match(name):
        return pushed["split"]
    # The last word decides, so that eval_suite/train.csv is for training.
    words = reversed(re.findall("[a-z]+", name.lower()))
    return next((_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD), None)


def check_shards(names: Iterable[str], where: str) -> None:
    """Refuses a set such as train-00000-of-00003 that lacks some of its files."""
    found = Counter((shard["stem"], int(shard["total"])) for shard in map(_SHARD.match, names) if shard)
    for (stem, total), count in found.items():
        if count < total:
            raise TreadleError(f"{where} has only {count} of the {total} shards of {stem}. Fetch the others.")
