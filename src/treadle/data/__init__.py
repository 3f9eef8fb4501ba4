"""Reads data sets. A source gives rows as they were written; the rows' columns give tasks."""

from treadle.data.answers import answer_text
from treadle.data.config import DataConfig
from treadle.data.rows import DataRow
from treadle.data.sources import read_rows, resolve_source, source_exists
from treadle.data.tasks import load_tasks

__all__ = ["DataConfig", "DataRow", "answer_text", "load_tasks", "read_rows", "resolve_source", "source_exists"]
