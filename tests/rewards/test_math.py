import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from treadle.rewards import Grader
from treadle.types import Grade, Task

TOWER = r"\boxed{9^{9^{9^{9^{9}}}}}"


@pytest.fixture(scope="module")
def score():
    """Shares one worker, which is slow to start."""
    with Grader("math") as grader:
        yield lambda completion, answer: asyncio.run(grader.grade(completion, Task("?", answer))).reward


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("It costs $1,250.00.", "1250", 1),
        (r"\boxed{\$1{,}250}", "1,250", 1),
        (r"First \boxed{3}, but no: \boxed{4}", "4", 1),
        (r"First \boxed{3}, but no: \boxed{4}", "3", 0),
        (r"\boxed{7}", "-7", 0),
        ("It is -7.", "7", 0),
        ("It is -$7.", "-7", 1),
        ("It is \N{MINUS SIGN}7", "-7", 1),
        ("Pages 5-7", "7", 1),
        ("It is **18**.", "18", 1),
        ("It is .5", "1/2", 1),
        ("About 3/4 of it.", "0.75", 1),
        ("About 3/4 of it.", "4", 0),
        ("0.333333", "1/3", 1),
        ("0.33", "1/3", 0),
        ("0.00001", "1e-05", 1),
        ("0.00000001", "0.00000002", 0),
        ("12345678901234567891", "12345678901234567890", 0),
        pytest.param("9" * 5000, "9", 0, id="5000 digits"),
        ("#### 18 eggs\nThat took 2 steps.", "She has 9 * 2 = <<9*2=18>>18.\n#### 18", 1),
        ("#### Step 1: add\n#### 2. Double\nWe get 18.", "18", 1),
        (r"\boxed{18} after 2 steps", r"So $9 \cdot 2 = \boxed{18}$, for 2 days.", 1),
        ("18", "Twice 9 is what she has. The answer is: 18", 1),
        ("No idea.", "18", 0),
        (r"18, so \boxed{}", "18", 0),
    ],
)
def test_plain_numbers_match_by_value_without_a_worker(new_children, completion, answer, reward):
    with Grader("math") as grader:
        assert asyncio.run(grader.grade(completion, Task("?", answer))).reward == reward
        assert not new_children()


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        (r"\boxed{\frac{1}{\sqrt{2}}}", r"\frac{\sqrt{2}}{2}", 1),
        (r"\boxed{\dfrac{1}{2}}", "0.5", 1),
        (r"It is $\frac{1}{2}$.", "0.5", 1),
        (r"It is $\frac{1}{2}$.", "2", 0),
        (r"\boxed{-\frac{14}{2}}", "7", 0),
        (r"\boxed{\{2, 1\}}", r"The set is $\boxed{\{1,2\}}$.", 1),
        (r"\boxed{(x+1)^2}", "$x^2+2x+1$", 1),
        (r"\boxed{x = 5}", "5", 1),
        (r"\boxed{18 \text{ dollars}}", "18", 1),
        (r"\boxed{25\%}", "25", 1),
        ("#### 25%", "25", 1),
        (r"\boxed{1, 2, 3}", "3", 0),
        (r"\boxed{\frac{}{)(}}", "3", 0),
        (r"\boxed{1/0}", "1", 0),
    ],
)
def test_latex_matches_by_value(score, completion, answer, reward):
    assert score(completion, answer) == reward


@pytest.mark.parametrize(
    ("completion", "finished", "strict", "reward"),
    [
        ("<think>It may be 18", True, False, 0),
        (r"<think>It may be \boxed{18}", False, False, 0),
        (r"<think>\boxed{18}</think>I cannot say.", True, False, 0),
        ("It may be 17.</think>18", True, False, 1),
        ("So far we have 18", False, False, 0),
        (r"18, so \boxed{18", False, False, 0),
        ("#### 18", False, False, 0),
        ("#### 18\nNext", False, False, 1),
        (r"\boxed{18}. To check", False, False, 1),
        ("The answer is 18.", True, True, 0),
        (r"\boxed{18}", True, True, 1),
        ("#### 18", True, True, 1),
    ],
)
def test_credit_needs_a_final_answer(grade, completion, finished, strict, reward):
    assert grade({"math": {"strict": strict}}, completion, "18", finished=finished).reward == reward


def test_a_tower_of_powers_meets_its_deadline_and_the_next_answer_is_graded(new_children):
    async def both(grader):
        return await asyncio.gather(*(grader.grade(text, Task("?", "8")) for text in (TOWER, r"\boxed{2^3}")))

    with Grader({"math": {"timeout": 2}}) as grader:
        tower, right = asyncio.run(both(grader))
        assert tower == Grade(None, {"math": None}, "math: timed out after 2 s")
        assert right.reward == 1
        assert len(new_children()) == 1
    assert not new_children()


def test_a_right_answer_scores_1_off_the_main_thread(score):
    with ThreadPoolExecutor(4) as threads:
        rewards = threads.map(score, [rf"\boxed{{\frac{{{n}}}{{2}}}}" for n in range(8)], ["2"] * 8)
    assert list(rewards) == [0, 0, 0, 0, 1, 0, 0, 0]
