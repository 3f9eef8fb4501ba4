"""What happens before a run's workers start."""

import subprocess
import sys

import treadle
from treadle.inputs.loading import load_inputs

TRAIN = """
import sys
from treadle.cli import main
try:
    main(sys.argv[1:])
finally:
    print("torch" in sys.modules)
"""


def test_a_bad_config_is_refused_without_the_wait_for_torch():
    command = [sys.executable, "-c", TRAIN, "train", "demo", "--steps", "0"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "steps" in result.stderr
    assert (result.returncode, result.stdout) == (1, "False\n")


def test_the_inputs_hold_the_resolved_config(run_config):
    config = treadle.load_config(run_config, {"passes": 1.25, "rollout.choices": True, "rollout.check_golds": False})
    with load_inputs(config, evaluation=False) as inputs:
        assert (inputs.config.steps, inputs.config.passes) == (3, None)
        assert set(inputs.config.rollout.choices) == {task.answer for task in inputs.tasks}
