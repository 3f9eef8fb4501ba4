"""`treadle data`."""

from treadle.commands import Source
from treadle.monitor.terminal import print_lines


def data(
    file: Source,
    /,
    *,
    prompt_column: str | None = None,
    answer_column: str | None = None,
    show_columns: str | None = None,
    encoding: str | None = None,
) -> None:
    """Print each row of a data set as the trainer will see it.

    Parameters
    ----------
    file
        A file, a folder, `file.py:function` or `hf:owner/name[@revision][:config]:split`, with an optional `@[a:b]`
        slice.
    prompt_column
        The column that holds the prompt, when it is not a usual one.
    answer_column
        The column that holds the answer, when it is not a usual one.
    show_columns
        Columns to add to each prompt, such as `passage,choices`. `""` adds none.
    encoding
        The code page of a text file that is not Unicode, such as `cp1250`.
    """
    from treadle.data import load_tasks

    shown = None if show_columns is None else [name for name in show_columns.split(",") if name.strip()]
    tasks = load_tasks(
        file, prompt_column=prompt_column, answer_column=answer_column, show_columns=shown, encoding=encoding
    )
    print_lines({"prompt": t.prompt, "answer": t.answer} | ({"tools": t.tools} if t.tools else {}) for t in tasks)
