"""What a run holds fixed about a source, so that every later start reads the same rows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Pin:
    source: str = ""
    """The source as the config names it, without its slice."""
    commit: str | None = None
    """The commit of a hub data set."""
    converted: bool = False
    """Whether that commit is one of the hub's Parquet conversion."""
    encoding: str | None = None
    prompts: tuple[str, ...] = ()
    """Names for the prompt's column, of which the first that the rows have is read."""
    answers: tuple[str, ...] = ()
    replies: tuple[str, ...] = ()
    extras: bool = True
    """Whether system and history columns, other names for tools and the names of class labels are read."""

    @property
    def settles_columns(self) -> bool:
        """Whether it says which columns count, so that none is in doubt."""
        return bool(self.prompts)


UNPINNED = Pin()
