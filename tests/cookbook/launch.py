"""Runs a tinker-cookbook recipe that calls nothing but the server: python launch.py RECIPE KEY=VALUE..."""

import os
import runpy
import sys

assert os.environ["TINKER_BASE_URL"].startswith("http://127.0.0.1:")
os.environ |= {"TINKER_TELEMETRY": "0", "HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}

from tinker_cookbook.utils import cost_estimation  # noqa: E402

# The training loops fetch the vendor's price list, unless they believe that they have tried already.
assert cost_estimation._pricing_fetched is False, "Find out how this release fetches prices, and switch that off."
cost_estimation._pricing_fetched = True

runpy.run_module(f"tinker_cookbook.recipes.{sys.argv.pop(1)}.train", run_name="__main__")
