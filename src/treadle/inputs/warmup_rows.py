"""How a warm-up's rows are read: by the run's own columns, where they have them."""

from typing import Any

from treadle.config.run import Config
from treadle.data import DataConfig
from treadle.data.columns import CHAT_NAMES, USUAL_NAMES, find, fold, one_of_each_shape
from treadle.data.recognition import WRITTEN_REPLIES
from treadle.data.sources import location_of, read_rows_expecting
from treadle.errors import TreadleError

COLUMN_KEYS = ("prompt_column", "answer_column", "show_columns")


def warmup_data(config: Config) -> DataConfig:
    warmup, source = config.warmup, config.warmup.data or ""
    sharing = [each.data for each in config.sources.values() if _is_same(each.data.train, source)]
    data = sharing[0] if sharing else config.data
    columns: dict[str, Any] = {key: getattr(data, key) for key in COLUMN_KEYS}
    if data.pin(source).settles_columns:
        columns = dict.fromkeys(COLUMN_KEYS)
    elif not sharing and (data.prompt_column or data.answer_column):
        columns |= _present_columns(data, source, has_own_answer=bool(warmup.answer_column))
    columns["prompt_column"] = warmup.prompt_column or columns["prompt_column"]
    columns["answer_column"] = warmup.answer_column or columns["answer_column"]
    return config.data.model_copy(update={"train": source, "encoding": data.encoding, **columns})


def _is_same(first: str, second: str) -> bool:
    """Whether two sources are one. Rows that are given from Python are named only by their type."""
    same_object = getattr(first, "value", None) is getattr(second, "value", None)
    return same_object and location_of(first) == location_of(second)


def _present_columns(data: DataConfig, source: str, *, has_own_answer: bool) -> dict[str, Any]:
    expected = USUAL_NAMES | {fold(name) for name in (data.prompt_column, data.answer_column) if name}
    shapes = one_of_each_shape(read_rows_expecting(source, expected, data.encoding, data.pin(source)))

    def present(name: str | None) -> str | None:
        return name if name and any(find(row, name) for row in shapes) else None

    prompt, answer = present(data.prompt_column), present(data.answer_column)
    replies = [name for name in WRITTEN_REPLIES if present(name) and name != fold(answer or "")]
    if answer and replies and not has_own_answer:
        raise TreadleError(
            f"{shapes[0].where}: the warm-up's reply could be in {answer!r}, which data.answer_column names, or in "
            f"{replies[0]!r}. Name one with warmup.answer_column."
        )
    if prompt and fold(prompt) not in CHAT_NAMES and not (answer or replies) and any(map(present, CHAT_NAMES)):
        prompt = None  # Only the chat can hold a reply.
    return {"prompt_column": prompt, "answer_column": answer}
