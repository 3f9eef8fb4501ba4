import functools

import pytest
from pydantic import ValidationError

from treadle.errors import TreadleError
from treadle.rewards import Grader, RewardConfig, resolve_reward
from treadle.types.settings import Settings


class Config(Settings):
    reward: RewardConfig


def length(completion, answer):
    return len(completion)


@pytest.fixture
def reward_file(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("def score(completion, answer, scale=1, **row):\n    return scale\n")
    return path


@pytest.mark.parametrize(
    "reward",
    [
        "math",
        "my_reward.py:score",
        {"math": 1.0, "my.py:tidy": -0.2},
        {"math": {"weight": 1, "strict": True}, "format": {"use": "regex", "pattern": "a+", "timeout": 2}},
    ],
)
def test_every_form_round_trips_through_json(reward):
    config = Config(reward=reward)
    assert config.model_dump(mode="json") == {"reward": reward}
    assert Config.model_validate_json(config.model_dump_json()) == config


def test_a_callable_dumps_as_a_description_that_validates_but_does_not_load():
    config = Config(reward={"a": {"use": length}, "b": {"use": functools.partial(length)}})
    assert config.model_dump()["reward"]["a"]["use"] is length
    dumped = config.model_dump(mode="json")
    assert dumped["reward"] == {"a": {"use": f"<python {__name__}.length>"}, "b": {"use": "<python functools.partial>"}}
    with pytest.raises(TreadleError, match="was passed from Python"):
        Grader(Config(**dumped).reward)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (3, "give a name"),
        ("", "give a name"),
        ({}, "give a name"),
        (["math", 1], "table of weights"),
        ({"math": "high"}, "math: the weight must be a finite number"),
        ({"math": True}, "the weight must be"),
        ({"math": {"weight": float("nan")}}, "the weight must be"),
        ({"math": {"timeout": 0}}, "positive number of seconds"),
        ({"mine": {"use": 3}}, "use must be a name"),
        ({"use": "regex", "pattern": "a"}, "belongs inside a part's table"),
        ({"a.py:score": 1, "b.py:score": 1}, "two parts are called 'score'"),
    ],
)
def test_a_bad_config_gives_one_readable_error(reward, message):
    with pytest.raises(ValidationError, match=message) as caught:
        Config(reward=reward)
    assert [error["loc"] for error in caught.value.errors()] == [("reward",)]
    with pytest.raises(TreadleError, match=message):
        Grader(reward)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("maths", "Did you mean 'math'"),
        ("absent.py:score", "there is no file"),
        ({"math": {"strikt": True}}, "Reward 'math': Unknown option 'strikt'. Did you mean 'strict'"),
        ({"exact": {"wieght": 1}}, "Did you mean 'weight'"),
        ({"math": {"strict": "very"}}, "strict = 'very'.*boolean"),
        ({"tidy": {"use": "regex", "pattern": "("}}, "Reward 'tidy'.*not a valid regular expression"),
        (lambda: 1, "cannot take a completion and an answer"),
        (lambda prompt, answer: 1, "cannot take a completion and an answer"),
        (lambda answer, city: 1, "cannot take a completion and an answer"),
        ({"slow": {"use": lambda text: 1, "retries": "many"}}, "retries must be a whole number"),
        (dict, "is a class"),
    ],
)
def test_the_constructor_refuses_what_cannot_run(reward, message):
    with pytest.raises(TreadleError, match=message):
        Grader(reward)


def test_options_reach_a_function_and_row_does_not_swallow_a_misspelt_one(grade, reward_file):
    assert grade({f"{reward_file}:score": {"scale": 3}}, columns={"scale": 2}).reward == 3
    with pytest.raises(TreadleError, match="Did you mean 'scale'"):
        Grader({f"{reward_file}:score": {"scael": 3}})


def test_references_become_absolute_and_names_stay_short(grade, reward_file):
    base, absolute = reward_file.parent, f"{reward_file.resolve()}:score"
    assert resolve_reward("mine.py:score", base) == absolute
    for unchanged in ("absent.py:score", "math", length):
        assert resolve_reward(unchanged, base) == unchanged
    mix = resolve_reward({"mine.py:score": 1, "twice": {"use": "mine.py:score", "scale": 2}}, base)
    assert mix == {absolute: 1, "twice": {"use": absolute, "scale": 2}} == resolve_reward(mix, base)
    assert grade(mix).parts == {"score": 1, "twice": 2}
