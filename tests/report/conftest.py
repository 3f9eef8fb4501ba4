from functools import partial

import pytest
import stored_runs

from treadle.chat import Chat


@pytest.fixture(scope="session")
def episode(tiny_folder):
    return partial(stored_runs.episode, Chat(tiny_folder).encode_text)


@pytest.fixture
def folder(tmp_path, tiny_folder):
    return stored_runs.new_run(tmp_path / "a run?#%", tiny_folder)
