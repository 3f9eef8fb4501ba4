"""The `[data]` table of a config."""

from typing import Annotated

from pydantic import Field

from treadle.data.tasks import load_tasks
from treadle.types import Task
from treadle.types.settings import PathTo, Role, Settings


class DataConfig(Settings):
    """Where the prompts come from, and how their columns are read."""

    train: Annotated[str, Role.MAY_CHANGE, PathTo.DATA]
    """A file, a folder, `file.py:function` or `hf:owner/name[:config]:split`, with an optional `@[a:b]` slice."""
    eval: Annotated[dict[str, str], Role.MAY_CHANGE, Role.WARMUP_EVAL, PathTo.DATA] = Field(default_factory=dict)
    """Evaluation sets by name. Each source is written like `train`."""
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
