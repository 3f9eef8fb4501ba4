"""`treadle data`."""

from treadle.commands import Source
from treadle.monitor.terminal import print_lines


def data(file: Source, /, *, prompt_column: str | None = None, answer_column: str | None = None) -> None:
    """Print each row of a data set as the trainer will see it.

    Parameters
    ----------
    file
        A file, a folder, `file.py:function` or `hf:owner/name[:config]:split`, with an optional `@[a:b]` slice.
    prompt_column
        The column that holds the prompt, when it is not a usual one.
    answer_column
        The column that holds the answer, when it is not a usual one.
    """
    from treadle.data import load_tasks

    tasks = load_tasks(file, prompt_column=prompt_column, answer_column=answer_column)
    print_lines({"prompt": t.prompt, "answer": t.answer} | ({"tools": t.tools} if t.tools else {}) for t in tasks)
