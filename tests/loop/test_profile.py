import pytest
import runs

import treadle
from treadle.loop.callbacks.profiling import Event, own_seconds, read_events


def test_one_steady_step_is_traced_and_the_run_is_the_same(run_config, tmp_path, capsys):
    run = treadle.train(run_config, profile=True)
    (trace,) = run.path.glob("profile-*.json")
    names = {event.name for event in read_events(trace)}
    assert trace.name == "profile-step-000003.json" and {"rollout", "training", "publishing"} <= names
    assert any("Backward" in name for name in names) and "aten::" in capsys.readouterr().err
    runs.assert_same_run(run.path, treadle.train(run_config, {"out": str(tmp_path / "plain")}).path)


def test_time_in_a_nested_operator_counts_once():
    spans = [("outer", 1, 0, 10), ("inner", 1, 2, 3), ("inner", 1, 6, 1), ("other thread", 2, 1, 4)]
    events = [Event(name=name, tid=thread, ts=start * 1e6, dur=length * 1e6) for name, thread, start, length in spans]
    assert own_seconds(events) == pytest.approx({"outer": 6, "inner": 4, "other thread": 4})
