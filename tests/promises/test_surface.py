"""A program written against a release keeps working."""

import json

import pytest
from promises import surface

pytestmark = pytest.mark.quick

RECORDED = json.loads(surface.RECORD.read_text())


def test_nothing_that_was_released_is_broken():
    assert list(surface.breaks(RECORDED, surface.describe(RECORDED))) == []


def test_nothing_becomes_public_by_accident():
    assert surface.describe(RECORDED) == RECORDED, "If this is to be kept for ever, run tests/promises/surface.py."


def test_a_member_is_public_only_once_it_is_recorded():
    assert "python Chat.render" not in surface.describe(RECORDED)
    assert "python Chat.render" in surface.describe({"python Chat.render"})


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        (["a", "b=1", "c=2", "*d=3", "*e=4"], False),
        (["a=0", "b=1", "*d=3"], False),
        (["b=1", "a", "*d=3"], True),
        (["a", "b=2", "*d=3"], True),
        (["a", "b=1"], True),
        (["a", "b=1", "*d=3", "*e"], True),
    ],
)
def test_what_counts_as_a_break(now, breaks):
    assert bool(list(surface.breaks({"f": ["a", "b=1", "*d=3"]}, {"f": now}))) == breaks
