"""A value that was once the default is a choice like any other, but for a stored run."""

import json

import pytest
from stored_runs import new_run

from treadle import TreadleError

SERVER = {"server": "http://127.0.0.1:1"}
OLD = {"engine": {"prefill_tokens": 1024}, "learner": {"recompute": False}}


@pytest.mark.parametrize(
    ("where", "section"), [(SERVER, "engine"), (SERVER, "learner"), ({"vllm": {"launch": True}}, "engine")]
)
def test_it_is_refused_where_it_would_be_ignored_and_a_stored_run_still_opens(tmp_path, where, section):
    with pytest.raises(TreadleError, match=section):
        new_run(tmp_path / "refused", "model", **where, **{section: OLD[section]})
    run = new_run(tmp_path / "run", "model", **where)
    config, record = run.config(), json.loads((run.path / "config.json").read_text())
    record["config"][section] |= OLD[section]
    (run.path / "config.json").write_text(json.dumps(record))
    assert run.config() == config


def test_a_run_that_used_it_keeps_it(tmp_path):
    config = new_run(tmp_path, "model", **OLD).config()
    assert (config.engine.prefill_tokens, config.learner.recompute) == (1024, False)
