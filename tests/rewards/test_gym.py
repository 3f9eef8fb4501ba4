import asyncio

import pytest
import runs

import treadle
from treadle import TreadleError


def grade(source, answer_of):
    tasks = treadle.load_tasks(source)
    with treadle.Grader("gym") as grader:
        grader.check(tasks)
        return [asyncio.run(grader.grade(text, tasks[0])).reward for text in answer_of(tasks[0].answer)]


def test_the_tasks_own_scorer_grades_and_an_answer_is_never_run(tmp_path):
    program = f"open({str(tmp_path / 'ran')!r}, 'w')"
    nested = f"sin({program!r})"
    right, other, *wrong = grade(
        "gym:countdown?size=3", lambda a: [f"<answer>{a}</answer>", f"({a})", "1", program, nested]
    )
    assert (right, other) == (1, 1) and max(wrong) < 0.1
    assert grade("gym:n_queens?n=6&max_remove=2@[0:1]", lambda a: [a, program]) == [1, 0]
    assert not (tmp_path / "ran").exists()


def test_sources_repeat_and_take_options():
    first, again, other = (treadle.load_tasks(f"gym:chain_sum{options}@[0:5]") for options in ("", "", "?seed=9"))
    assert first == again and first[0].prompt != other[0].prompt
    for source, message in (("gym:chain_sun", "Did you mean 'chain_sum'"), ("gym:chain_sum?digits=2", "digits")):
        with pytest.raises(TreadleError, match=message):
            treadle.load_tasks(source)


def test_a_run_trains_on_gym_tasks_and_refuses_other_data(run_config):
    with pytest.raises(TreadleError, match="not from reasoning-gym"):
        treadle.train(run_config, {"reward": "gym"})
    run = treadle.train(run_config, {"reward": "gym", "data.train": "gym:chain_sum?size=8", "steps": 1})
    assert runs.steps(run)[0]["episodes/ungraded"] == 0


def test_an_option_may_hold_a_plus():
    tasks = treadle.load_tasks('gym:basic_arithmetic?operators=["+"]&size=3')
    assert all("+" in task.prompt for task in tasks)


def test_the_scorer_sees_the_question_that_was_asked_whatever_the_hash_seed():
    tasks = treadle.load_tasks("gym:polynomial_multiplication?size=12")

    async def rewards(grader):
        return [(await grader.grade(task.answer, task)).reward for task in tasks]

    with treadle.Grader("gym") as grader:
        assert asyncio.run(rewards(grader)) == [1] * 12


def test_an_answer_that_the_scorer_cannot_read_is_wrong_and_not_ungraded():
    assert grade("gym:prime_factorization?size=1", lambda a: [a, "I do not know"]) == [1, 0]
