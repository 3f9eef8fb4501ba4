"""Puts some cases of a test in the slow tier, while `make test` keeps the others."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_but(cases, *kept):
    """Each of `cases`, of which only those `kept` are in `make test`."""
    assert set(kept) <= set(cases)
    return [case if case in kept else slow(case) for case in cases]
