"""One file for each verb of the `treadle` command. Each imports what it needs when it runs, so `--help` is quick."""

from typing import Annotated, Literal

from cyclopts import Parameter

Source = Annotated[str, Parameter(allow_leading_hyphen=True)]
"""A data source. `-`, with or without a slice, is standard input and no flag."""
Checkpoint = int | Literal["best"] | None
