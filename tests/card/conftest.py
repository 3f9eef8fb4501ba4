import pytest


@pytest.fixture
def card_config(run_config):
    """Two steps that are short enough for Triton's interpreter."""
    return run_config | {"device": "cuda", "steps": 2, "rollout": {"prompts": 2, "group_size": 2, "max_tokens": 4}}
