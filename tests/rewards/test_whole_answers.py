"""`math` and `choice` pay for the whole stated answer, by its value, and for no part of it."""

import asyncio
import random
from decimal import Decimal
from fractions import Fraction

import pytest

from treadle import Grader, Task


@pytest.fixture(scope="module")
def score():
    with Grader("math") as grader:
        yield lambda completion, answer: asyncio.run(grader.grade(completion, Task("?", answer))).reward


# A completion, the gold answers that it earns, and those that it does not.
STATED = [
    (r"Answer: $5\sqrt{7}$", [r"5\sqrt{7}", r"\sqrt{175}"], ["7", "5"]),
    ("Answer: 3^{12}", ["531441", "3^{12}"], ["12", "3"]),
    ("So it comes to 2^10.", ["1024"], ["10", "2"]),
    ("It comes to 2**10.", ["1024"], ["10"]),
    (r"<answer>\sqrt{5}</answer>", [r"\sqrt{5}"], ["5"]),
    ("<answer>\n42\n</answer> That took 3 steps.", ["42"], ["3"]),
    ("<answer>The total is 42 apples", ["42"], []),
    ("Answer: 61\nI tried it 2 ways.", ["61"], ["2"]),
    ("**Final Answer:** 61. I tried it 2 ways.", ["61"], ["2"]),
    ("The answer is 18 dollars for 2 days.", ["18"], ["2"]),
    ("The final answer is:\n\\[\n\\frac{\\pi}{2}\n\\]", [r"\pi/2"], ["2"]),
    ('{"steps": 3, "answer": "12", "sure": 1}', ["12"], ["1", "3"]),
    ("Answer: 16 - 3 - 4 = 9 eggs\nShe makes 9 * 2 = 18 dollars.", ["18"], ["9"]),
    ("Answer: First she has 16.\nThen she has 18.", ["18"], ["16"]),
    ("\\boxed{17}\nThat was wrong. The answer is 18.", ["18"], ["17"]),
    ("\\boxed{18}\nThe answer is right, as 2 checks show.", ["18"], ["2"]),
    ("It is sqrt(2).", [r"\sqrt{2}"], ["2"]),
    ("It is the square root of 2.", [r"\sqrt2"], ["2"]),
    ("It is 3√2", [r"3\sqrt{2}"], ["2", "3"]),
    ("The area is 4π.", [r"4\pi"], ["4"]),
    ("The area is 4 pi.", [r"4\pi"], ["4"]),
    ("We get 2x + 3.", ["3 + 2x"], ["3", "2"]),
    ("We get $xy + 1$.", ["1+xy"], ["1"]),
    ("We get 5t.", ["5t"], ["5"]),
    ("We get $x^2$", ["x^2"], ["2"]),
    ("We get x²", ["x^2"], ["2"]),
    (r"So $\log_2 3$.", [r"\log_2 3"], ["3", "2"]),
    ("So x > 5.", ["x>5"], ["5"]),
    ("So x = 5.", ["5"], []),
    ("The point is (3, 4).", ["(3,4)"], ["4", "3", "(4,3)"]),
    ("The interval is $[1, 2)$.", ["[1,2)"], ["2", "[1,2]"]),
    ("The roots are 2 and 5.", ["5, 2"], ["5", "2"]),
    ("So x = 2 or x = 5.", ["2,5"], ["5", "2"]),
    (r"They are $\boxed{2}$ and $\boxed{5}$.", ["2, 5", '["2", "5"]'], ["5", "2"]),
    (r"\boxed{3} or maybe \boxed{4}", [], ["3", "4"]),
    (r"\boxed{3}\boxed{4}\boxed{5}", [], ["3", "5"]),
    (r"\boxed{4}, \boxed{4}", ["4"], []),
    ("Answer: 17 or 18", [], ["17", "18"]),
    ("Answer: 17 apples or 18 apples", [], ["17", "18"]),
    ("The answer is 17. Or maybe 18.", [], ["17", "18"]),
    ("It is 17 apples or 18 apples.", [], ["17", "18"]),
    ("Answer: 18 (or 19)", [], ["18", "19"]),
    ("Answer: 5 to 7", [], ["5", "7"]),
    ("Answer: 5-7", ["-2"], ["5", "7"]),
    ("Answer: 0.5 or 1/2", ["0.5"], ["2"]),
    ("The answer is 18 (9 * 2).", ["18"], ["2"]),
    ("The answer is not 18.", [], ["18"]),
    ("After day 3, 18 remain.", ["18"], ["3"]),
    ("It is negative 5.", ["-5"], ["5"]),
    ("It is 2 1/2 cups.", ["2.5"], ["0.5", "2"]),
    (r"\boxed{2\frac{1}{2}}", ["2.5"], ["1", "0.5"]),
    ("It is 2½.", ["2.5"], ["2"]),
    ("It is 1.5 million.", ["1500000"], ["1.5"]),
    (r"\boxed{1.5 \text{ million}}", ["1,500,000"], ["1.5"]),
    ("The answer is 18!", ["18"], []),
    ("Answer: $5!$", ["120"], ["5"]),
    ("It ends at 4:30.", ["4:30", "4:30 pm"], ["30", "4", "2:15"]),
    ("Answer: 4:30 am", ["4:30 a.m."], ["4:30 pm"]),
    ("It takes 2 hours 30 minutes.", ["2 hours 30 minutes"], ["30", "2", "3 hours 30 minutes"]),
    (r"\boxed{2 \text{ hours } 30 \text{ minutes}}", ["2 hours 30 minutes"], ["30", "2", "60"]),
    (r"\boxed{40 miles per hour}", ["40 miles per hour", "40"], ["41 miles per hour", "40 km per hour"]),
    (r"\boxed{5 \text{ cm}^2}", ["5"], ["25"]),
    (r"\boxed{90^\circ}", ["90", "90 degrees"], []),
    (r"\boxed{3\sqrt{2} \text{ cm}}", [r"\sqrt{18}"], ["3"]),
    (r"\boxed{7.2 \times 10^{21}}", ["7.2e21", "7200000000000000000000"], ["7.2e20", "21", "7.2"]),
    ("It is 3 \N{MULTIPLICATION SIGN} 10⁻⁸ m.", ["3e-8"], ["2e-8", "8", "0"]),
    (r"\boxed{10^{-9}}", ["1e-9"], ["1e-10", "0"]),
    (r"\boxed{\frac{1}{2^{99}}}", ["2^{-99}"], ["2^{-98}", "0"]),
    (r"\boxed{\sqrt{2} \cdot 10^{-20}}", [r"\frac{\sqrt{2}}{10^{20}}"], [r"\sqrt{3} \cdot 10^{-20}", "0"]),
    (r"\boxed{(0.00000001, 2)}", ["(10^{-8}, 2)"], ["(0.00000002, 2)"]),
    (r"\boxed{0.0000001x}", [r"\frac{x}{10^7}"], ["0.0000002x"]),
    (r"\boxed{1.414214}", [r"\sqrt{2}"], ["1.4142135"]),
    (r"\boxed{1.41}", [], [r"\sqrt{2}"]),
    (r"Answer: $\sqrt{2} \approx 1.41$", [r"\sqrt{2}"], ["2"]),
    (r"\boxed{1/3}", ["0.3333333333333333"], ["0.333"]),
    (r"\boxed{2,5}", ['["2,5"]', "['2,5']", "5, 2"], ["2.5", "5", '["2"]']),
    (r"\boxed{0.5}", [r'["\\frac{1}{2}", "0.5"]'], ['["0.5", "2"]']),
    (r"\boxed{1, -1}", [r"\pm 1", r"\{-1, 1\}"], ["1"]),
    (r"\boxed 7", ["7"], []),
    (r"\boxed{\text{Evelyn}}", ["Evelyn", r"\text{Evelyn}"], ["Carla", "Eevlyn"]),
    ("The answer is yes.", ["Yes"], ["No"]),
    (r"\boxed{\text{no real roots}}", ["No real roots"], ["no roots"]),
    # What follows the answer does not replace it.
    ("\\boxed{18}\nIf it were 3 days, the answer would be 54.", ["18"], ["54"]),
    ("\\boxed{18}\nThe answer is a 2-digit number.", ["18"], ["2"]),
    ("\\boxed{18}\nThe answer is 100% correct.", ["18"], ["100"]),
    ("\\boxed{1/3}\nSo the answer is approximately 0.33.", ["1/3"], ["0.33"]),
    ("Answer: 9 * 2 = 18\nI checked it 3 ways.", ["18"], ["3"]),
    ("Answer: 5. She has five.\nIt took 2 steps.", ["5"], ["2"]),
    ("Answer: 1. She has 16.\n2. She gains 2, and has 18.", ["18"], ["1"]),
    ("**Answer:** She makes **$18** by selling 9 eggs.", ["18"], ["9"]),
    ("### Final Answer\n$$61$$\nI checked it 2 ways.", ["61"], ["2"]),
    # Hedges.
    ("<answer>17</answer> or <answer>18</answer>", [], ["17", "18"]),
    ("<answer>17\n18</answer>", [], ["17", "18"]),
    ("Answer:\n- 17\n- 18", ["17, 18"], ["17", "-17", "18"]),
    *((f"Answer: 17{hedge}", [], ["17", "18"]) for hedge in ("; 18", " OR 18", ", maybe 18", " (maybe 18)")),
    *((f"Answer: 17 or {hedge}", [], ["17", "18"]) for hedge in ("about 18", "more")),
    (r"\boxed{5 \text{ or more}}", [], ["5"]),
    ("The answer is less than 5.", [], ["5"]),
    # Parts.
    (r"\boxed{1-abc}", ["-abc+1"], ["1"]),
    (r"\boxed{3/xyz}", [], ["3"]),
    ("Answer: 5 out of 8", ["5/8"], ["5", "8"]),
    *((f"Answer: 7 {word} 2", [], ["7", "2"]) for word in ("mod", "remainder", "choose", "by", "in")),
    ("Answer: 2 to the 5th power", ["32"], ["2", "5"]),
    ("Answer: 2 thirds", [], ["2"]),
    ("Answer: 5'3\"", [], ["5", "3"]),
    (r"\boxed{5 \text{ Million}}", ["5000000"], ["5"]),
    (r"\boxed{\sqrt{2} \text{ million}}", [], [r"\sqrt{2}"]),
    ("答案是 3万", ["30000"], ["3"]),
    (r"\boxed{3\mathrm{i}}", ["3i"], ["3"]),
    ("Answer: 2θ", [r"2\theta"], ["2"]),
    ("Answer: ∛8", ["2"], ["8"]),
    ("Answer: arctan(2)", [r"\arctan 2"], ["2"]),
    ("Answer: sqrt(2*(3+1))", [r"\sqrt{8}"], ["8"]),
    ("Answer: (0, 2) \N{UNION} (3, ∞)", [r"(0,2)\cup(3,\infty)"], ["(0,2)"]),
    # What math-verify would drop or multiply.
    (r"\boxed{101_2}", ["101_{2}"], ["101_3"]),
    (r"\boxed{0.1\overline{6}}", ["1/6"], ["0.1"]),
    (r"\boxed{30^\circ C}", ["30", "30 degrees"], [r"30^\circ F"]),
    (r"\boxed{5 \text{ cm}^2}", ["5 cm^2"], ["5 cm^3"]),
    (r"\boxed{ACB}", ["ACB"], ["ABC"]),
    (r"\boxed{2024-01-05}", ["2024-01-05"], ["2024-05-01"]),
    (r"\boxed{2 + 3 i}", ["3i+2"], ["2-3i", "2"]),
    (r"\boxed{(1 + i, 2)}", ["(1+1i, 2)"], ["(2, 1+1i)"]),
    # An equation gives a value only to a name or a sum.
    *((rf"\boxed{{{left} = 5}}", [], ["5"]) for left in ("2x+3y", "x^2", "2x", "xy", r"\sin x", "|x|", r"\frac{x}{2}")),
    *((rf"\boxed{{{left} = 5}}", ["5"], []) for left in ("x", "2+3", "x_1", "f(-3)", r"\angle ABC", "a + b = 2 + 3")),
    *((rf"\boxed{{{left} = 5}}", ["5"], []) for left in (r"\text{Sum}", "2 m + 3 m", r"\lim_{x \to 0} (x + 5)", "AB")),
    ("So 2x + 3y = 5.", ["2x+3y=5"], ["5", "x = 5"]),
    (r"\boxed{5}", ["x = 5"], ["2x+3y=5"]),
    (r"\boxed{x + y = 5, x - y = 1}", [], ["5, 1"]),
    (r"\boxed{x^2 - 1 = (x-1)(x+1)}", ["x^2-1"], []),
    # Letters and units.
    *((text, ["4abc"], ["4"]) for text in (r"\boxed{4 abc}", "Answer: 4 abc")),
    (r"\boxed{4 apples}", ["4"], []),
    (r"\boxed{abc}", ["abc", r"c \cdot b \cdot a"], ["cba"]),
    (r"\boxed{on}", ["on"], ["no"]),
    *(
        (frame.format(speed), ["5", "5 m/s", "5 metres per second"], ["5 m", "5 m/h", "5 m/s^2"])
        for speed in ("5 m/s", r"5 \text{ m/s}", "5 meters per second", "5 m per second", "5m/s")
        for frame in (r"\boxed{{{}}}", "Answer: {}")
    ),
    (r"\boxed{5 m}", ["5 meters"], ["5 m/s", "5 m^2"]),
    ("Answer: 40 miles an hour", ["40 mph", "40"], ["40 miles"]),
    (r"\boxed{3 apples, 4 pears}", ["4 pears, 3 apples", "3, 4"], ["4 apples, 3 pears"]),
    ("Answer: 1 red box and 4 blue boxes", ["4 blue, 1 red"], ["4 red boxes, 1 blue box"]),
    *((text, ["12", "12 m", "12m"], ["12 g"]) for text in (r"\boxed{12m}", "Answer: 12m", "I'm sure it is 12m.")),
    ("It weighs 500g.", ["500", "500 grams"], ["500 kg"]),
    (r"Let m be the mass. \boxed{12m}", ["12m"], ["12"]),
    ("It costs $12m.", [], ["12"]),
    *((text, ["42"], []) for text in ("<42>", "Answer: <42>", "#### <42>", r"\boxed{<42>}")),
    *((text, [], ["41", "42"]) for text in ("Answer: <42", "Answer: <41, 42>", "Answer: <41> or <42>")),
    # A remark on the work is no answer.
    *((f"Answer: She has 18 apples.{gap}I tried 2 ways.", ["18"], ["2"]) for gap in "\n "),
    ("Answer: She has 16 apples.\nShe buys 2 and has 18.\nI checked it 3 times.", ["18"], ["16", "3"]),
    ("Answer: She has 3 shirts.\nThere are 6 ways.", ["6"], ["3"]),
    # What stands around a number.
    *((text, ["50"], []) for text in ("She got a 50 on the test.", "It is a 50% rise.", "It was a 50-day trip.")),
    *((text, ["50"], []) for text in ("Answer: 50 N", "It is $50/hour.", "It is US$50.", "Total -> 50")),
    *((text, ["50"], []) for text in ("<solution>50</solution>", "50<|endoftext|>", r"\therefore 50")),
    *((rf"\boxed{{{label} 50}}", ["50"], []) for label in (r"\textbf{(C)}", r"\text{Answer:}")),
]


@pytest.mark.parametrize(("completion", "right", "wrong"), STATED)
def test_the_whole_answer_earns_and_no_part_of_it_does(score, completion, right, wrong):
    scores = {gold: score(completion, gold) for gold in (*right, *wrong)}
    assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize(
    ("question", "reward"), [("A rope is 5m long. Add 7 m.", 1), ("Find $m$.", 0), ("Solve 3m = 36.", 0)]
)
def test_a_letter_is_no_unit_where_the_question_has_it_as_a_variable(question, reward):
    with Grader("math") as grader:
        for prompt in (question, [{"role": "user", "content": [{"type": "text", "text": question}]}]):
            assert asyncio.run(grader.grade(r"\boxed{12m}", Task(prompt, "12"))).reward == reward


def test_every_gold_answer_earns_full_reward_from_itself(score):
    golds = {gold for _, right, wrong in STATED for gold in (*right, *wrong) if not gold.startswith(("['", '["'))}
    assert [gold for gold in sorted(golds) if score(rf"\boxed{{{gold}}}", gold) != 1] == []


@pytest.mark.parametrize("piece", ["1", "1 ", "1,", "1+", "1 ab ", "}", "A\n", "\n "])
def test_an_answer_that_repeats_itself_without_end_scores_0(score, piece):
    for frame in ("{}", "Answer: 1{}", r"\boxed{{1{}}}"):
        assert [score(frame.format(piece * count), "7") for count in (3_000, 30_000)] == [0, 0]


FRAMES = [
    r"So \boxed{{{}}}, after 3 steps.",
    "Answer: ${}$\nI checked it 2 ways.",
    "<answer>{}</answer>",
    "We have 12 of them.\n#### {}",
    r"Of the 3 ways, the last gives \({}\).",
    "The final answer is **{}**.",
]


def decimal_forms(digits, exponent):
    value = Decimal(digits).scaleb(exponent)
    ratio, (mantissa, _, power) = Fraction(value), f"{value:e}".partition("e")
    return [
        f"{value:f}",
        f"{value:,f}",
        f"{value:e}",
        rf"{mantissa} \times 10^{{{int(power)}}}",
        rf"\frac{{{ratio.numerator}}}{{{ratio.denominator}}}",
        f"{2 * ratio.numerator}/{2 * ratio.denominator}",
    ]


def test_equal_numbers_agree_and_a_changed_digit_does_not_at_any_magnitude(score):
    draw = random.Random(0)
    for _ in range(400):
        digits = draw.choice([-1, 1]) * draw.randrange(2, 10 ** draw.randint(1, 14))
        exponent, frame = draw.randint(-30, 30), draw.choice(FRAMES)
        gold, same = (draw.choice(decimal_forms(digits, exponent)) for _ in range(2))
        changed = draw.choice([(digits + 1, exponent), (-digits, exponent), (digits, exponent + 1)])
        other = draw.choice(decimal_forms(*changed))
        assert (score(frame.format(same), gold), score(frame.format(other), gold)) == (1, 0), (gold, same, other)


FORMULAS = [
    (r"{a}\sqrt{{{b}}}", r"\sqrt{{{a}^2 \cdot {b}}}"),
    (r"\frac{{{a}\pi}}{{{b}}}", r"\pi \cdot \frac{{{a}}}{{{b}}}"),
    (r"{a}^{{-{b}}}", r"\frac{{1}}{{{a}^{{{b}}}}}"),
    (r"{a}x + {b}", r"{b} + x \cdot {a}"),
    (r"({a}, {b})", r"\left({a}, \frac{{2 \cdot {b}}}{{2}}\right)"),
]


def test_equal_formulas_agree_and_neither_a_changed_one_nor_a_part_does(score):
    draw = random.Random(1)
    for _ in range(30):
        (gold, form), frame = draw.choice(FORMULAS), draw.choice(FRAMES)
        a, b = draw.randint(2, 40), draw.randint(41, 90)
        reply = frame.format(form.format(a=a, b=b))
        golds = [gold.format(a=a, b=b), gold.format(a=a, b=b + 1), str(a), str(b)]
        assert [score(reply, each) for each in golds] == [1, 0, 0, 0], reply


@pytest.mark.parametrize(
    ("completion", "letter"),
    [
        ("We get $\\boxed{x = 4}$.\n\n**Answer: C**", "C"),
        ("The answer is C, since $\\boxed{x = 4}$.", "C"),
        ("<answer>C</answer>", "C"),
        ("<answer>\n(c)\n</answer>", "C"),
        ("<answer>C. Paris</answer>", "C"),
        ("The answer is C, I think.", "C"),
        ("The answer is C and I am sure.", "C"),
        ("Answer:\n\nB", "B"),
        ("**Answer:** $\\text{B}$", "B"),
        ('{"answer": "B"}', "B"),
        ("A is wrong. Option B is correct.", "B"),
        ("A) is too low, and C) too high. I choose B.", "B"),
        ("The correct answer is (B) Paris.", "B"),
        (r"\boxed{\textbf{(B)}\ 12}", "B"),
        ("Lyon is smaller.\n\nB", "B"),
        ("\\boxed{A}\nNo. The answer is B.", "B"),
        (r"\boxed{A} or \boxed{B}", None),
        ("<answer>A, B</answer>", None),
        ("<answer>AB</answer>", None),
        ("The answer is A or maybe B.", None),
        ("The answer is A) Lyon or B) Paris.", None),
        ("Answer: A B", None),
        ("Either A or B is correct.", None),
        ("The answer is not B.", None),
        ("A\nB\nC", None),
        ("The answer is A bit unclear.", None),
        ("\\boxed{B}\nA tempting wrong answer is C.", "B"),
        ("Answer: B. If x were 2, the answer would be C.", "B"),
        ("Answer: B. One might think A is correct, but no.", "B"),
        ("Answer: B\nNeither A nor C is correct.", "B"),
        ("The answer is B, A is wrong.", "B"),
        ("The answer is (C) A and B", "C"),
        ("C) Both A and B.", "C"),
        ("Answer: (C) I", "C"),
        ("The answer is A as it is larger.", "A"),
        ("B\n\nParis is the capital.", "B"),
        ("A) no\nB) yes\n\n**Final Answer**\n\nB) yes", "B"),
        ("{'answer': 'B'}", "B"),
        ("Answer: [[B]]", "B"),
        (r"\boxed{\text{Option B}}", "B"),
        (r"\boxed{\mathrm{(B)}~12}", "B"),
        (r"The answer is C, as \boxed{F = ma}", "C"),
        (r"The answer is B. We get \boxed{x}.", "B"),
        ("I don't think the answer is C.", None),
        ("<answer>A</answer> or <answer>B</answer>", None),
        *((f"Answer: {hedge}", None) for hedge in ("B; C", "B OR C", "(b) or (c)", "B, maybe C", "B. Or maybe C.")),
        *((f"Answer: {hedge}", None) for hedge in ("(A)(B)", "A-C", "A B C D", "B\nC", "\nA) 1\nB) 2", "B-cells")),
        (r"\boxed{A) 1, B) 2}", None),
    ],
)
def test_a_choice_is_found_in_its_usual_forms(grade, completion, letter):
    assert [gold for gold in "ABC" if grade("choice", completion, gold).reward] == ([letter] if letter else [])


@pytest.mark.parametrize("reward", ["exact", "f1"])
def test_any_listed_wording_of_a_text_answer_earns(grade, reward):
    gold = '["The Big Apple", "New York"]'
    assert [grade(reward, reply, gold).reward for reply in ("new york", "Boston")] == [1, 0]


@pytest.mark.parametrize(
    "reasoning",
    [
        "[THINK]{}[/THINK]",
        "<|channel>thought\n{}<channel|>",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
    ],
)
def test_with_no_model_the_usual_marks_of_reasoning_are_known(grade, reasoning):
    thought = reasoning.format(r"It may be \boxed{3}.")
    assert [grade("math", f"{thought}It is 4.", gold).reward for gold in "34"] == [0, 1]
