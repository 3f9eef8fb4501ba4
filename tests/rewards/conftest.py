import asyncio

import psutil
import pytest

from treadle.rewards import Grader
from treadle.types import Task


@pytest.fixture
def grade():
    """Grades one answer with a grader of its own."""

    def grade(config, completion="", answer="", *, prompt="?", columns=None, **keywords):
        with Grader(config) as grader:
            return asyncio.run(grader.grade(completion, Task(prompt, answer, columns or {}), **keywords))

    return grade


@pytest.fixture
def new_children():
    """Lists the processes started since the test began."""
    before = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - before
