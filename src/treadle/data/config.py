"""The `[data]` table of a config."""

from typing import Annotated

from pydantic import Field

from treadle.data.given import DataSource
from treadle.data.tasks import load_tasks
from treadle.types import Task
from treadle.types.settings import PathTo, Role, Settings


class DataConfig(Settings):
    """Where the prompts come from, and how their columns are read."""

    train: Annotated[DataSource, Role.MAY_CHANGE, PathTo.DATA] = ""
    """A file, a folder, `file.py:function` or `hf:owner/name[:config]:split`, with an optional `@[a:b]` slice. From
    Python, also a list of dicts, a Dataset or a DataFrame. Required, unless every source of a mix has its own."""
    eval: Annotated[dict[str, DataSource], Role.MAY_CHANGE, Role.WARMUP_EVAL, PathTo.DATA] = Field(default_factory=dict)
    """Evaluation sets by name. Each is written like `train`. One with the name of a mix's source is read and graded as
    that source is."""
    reweight: Annotated[bool, Role.RL_ONLY] = False
    """Let a mix's weights follow the pass rate: draw less from a source that is nearly always or never solved."""
    shuffle: Annotated[bool, Role.FIXED] = True
    """Whether to visit the training rows in random order."""
    drop_repeats: bool = False
    """Keep only the first of the training rows that have the same prompt and answer."""
    prompt_column: str | None = None
    """The column that holds the prompt, when it is not a usual one. Dots reach into nested values."""
    answer_column: str | None = None
    """The column that holds the answer, when it is not a usual one. Dots reach into nested values."""
    system_prompt: Annotated[str | None, Role.WARMUP] = None
    """A system message for every prompt. It goes before the text of a row's own system message."""
    prompt_suffix: Annotated[str, Role.WARMUP] = ""
    """Text appended to each text prompt, or to the last user message of a chat."""

    def load(self, source: str, *, supervised: bool = False) -> list[Task]:
        """The tasks of `source`, read with these settings."""
        return load_tasks(
            source,
            prompt_column=self.prompt_column,
            answer_column=self.answer_column,
            system_prompt=self.system_prompt,
            prompt_suffix=self.prompt_suffix,
            supervised=supervised,
        )
