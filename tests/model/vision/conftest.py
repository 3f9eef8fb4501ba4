import pytest
import tiny_vision

import treadle


@pytest.fixture(scope="session")
def seeing_folder(tmp_path_factory):
    return tiny_vision.make_model(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="session")
def seeing_model(seeing_folder):
    return treadle.load_model(seeing_folder)


@pytest.fixture(scope="session")
def seeing_oracle(seeing_folder):
    return tiny_vision.Oracle(seeing_folder)
