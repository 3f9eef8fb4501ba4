import pytest
from trl.rewards import get_repetition_penalty_reward, think_format_reward

from treadle.errors import TreadleError
from treadle.rewards import Grader
from treadle.types import Task

CHAT = [{"role": "user", "content": "?"}]


def test_functions_from_trl_work_unchanged(grade):
    assert grade(think_format_reward, "<think>a</think>b", prompt=CHAT).parts == {"think_format_reward": 1}
    assert grade(think_format_reward, "b", prompt=CHAT).reward == 0
    repetition = get_repetition_penalty_reward(ngram_size=1)
    assert grade(repetition, "a a a b", tokens=(5, 5, 5, 6)).reward == -0.5
    assert "without its tokens" in grade(repetition, "a a a b").error


@pytest.mark.parametrize(("prompt", "sent"), [("?", "c"), (CHAT, [{"role": "assistant", "content": "c"}])])
def test_everything_arrives_as_a_batch_of_one(grade, prompt, sent):
    seen = []

    async def reward(prompts, completions, completion_ids, solution, label, **columns):
        seen.extend([prompts, completions, completion_ids, solution, label, columns["answer"]])
        return [0.5]

    assert grade(reward, "c", "a", prompt=prompt, columns={"label": 3}, tokens=(7,)).reward == 0.5
    assert seen == [[prompt], [sent], [[7]], ["a"], [3], ["a"]]


@pytest.mark.parametrize(("result", "cause"), [([None], "None"), (1.0, "list of one"), ([1, 2], "list of one")])
def test_anything_but_one_score_is_ungraded(grade, result, cause):
    assert cause in grade(lambda completions: result).error


def test_what_treadle_cannot_supply_is_said_aloud(grade):
    with pytest.raises(TreadleError, match="trainer_state"):
        Grader(lambda completions, trainer_state: [1])
    with pytest.raises(TreadleError, match="row 0 has no column 'solution'"):
        Grader(lambda completions, solution: [1]).check([Task("?")])
    with pytest.warns(UserWarning, match="does not record"):
        assert grade(lambda completions, log_metric: log_metric("a", 1) or [1]).reward == 1
