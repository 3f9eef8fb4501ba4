import asyncio

import pytest

from treadle.errors import TreadleError
from treadle.rewards import Grader
from treadle.types import Grade, Task

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        (" new\n YORK. ", "New York", 1),
        ("Zu\N{COMBINING DIAERESIS}rich", "Zürich", 1),
        ("<think>Lyon?</think>\nParis", "Paris", 1),
        ("<think>Paris", "Paris", 0),
        ("The city is Paris", "Paris", 0),
        ("北京。", "北京", 1),
        ("7", "-7", 0),
        ("C", "C++", 0),
        ("", ".", 0),
    ],
)
def test_exact(grade, completion, answer, reward):
    assert grade("exact", completion, answer).reward == reward


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("paris!", "Paris", 1),
        ("The city is Paris.", "Paris", 0.4),
        ("Paris Paris Paris", "Paris", 0.5),
        ("York", "New York", 2 / 3),
        ("", "Paris", 0),
        ("", "+", 0),
        ("+", "+", 1),
        ("कीमा", "काम", 0),
        ("北京市", "北京", 0.8),
    ],
)
def test_f1(grade, completion, answer, reward):
    assert grade("f1", completion, answer).reward == pytest.approx(reward)


@pytest.mark.parametrize(
    ("completion", "letter"),
    [
        ("B", "B"),
        ("(b).", "B"),
        ("**B) Paris**", "B"),
        (r"Not A. \boxed{\text{B}}", "B"),
        ("The answer is A. No, the answer is (B), since C is wrong.", "B"),
        ("**Answer:** b", "B"),
        ("The correct option is A because it is blue.", "A"),
        ("The answer is a city.", None),
        ("Answer: A good guess is hard.", None),
        ("A city in France.", None),
        ("The answer is A or B.", None),
        ("A) Lyon\nB) Paris", None),
        ("<think>The answer is B", None),
        *((f"{word}C", "C") for word in ("Antwort: ", "Réponse : ", "정답: ", "Ответ: ", "答え\uff1a", "उत्तर: ")),
        ("**Respuesta:** (C) París", "C"),
        ("Antwort: C, weil A falsch ist.", "C"),
        ("Antwort: C\n\nLyon ist kleiner.", "C"),
        ("Antwort: B) Vitamin C", "B"),
        ("B) Vitamin C", "B"),
        ("Antwort: c", "C"),
        ("Die richtige Antwort ist C, weil Paris größer ist.", "C"),
        ("A) ist falsch. Richtig ist C.", "C"),
        ("Correct: C\nIncorrect: A", "C"),
        ("A) is wrong.", None),
        ("Let C(t) be the cost.", None),
        ("We need P(A)", None),
        ("B) Oranges. They are rich in vitamin C.", None),
        *((f"Antwort: {hedge}", None) for hedge in ("B/C", "B-C", "B & C", "B und C", "(B)/(C)")),
        ("Antwort: C\n\nDie Option (A) ist falsch.", "C"),
        ("Optionen:\nA) Lyon\n\nB) Nizza\n\nRichtig ist C.", "C"),
        ("It is a combination of (A) and (C).", None),
        ("A) ist falsch. Antwort: C", "C"),
        ("A) ist falsch.\nB) auch.\nRichtig ist C.", "C"),
        ("Antwort: A. Nein, doch nicht. Antwort: C", "C"),
        ("La bonne réponse est (C).", "C"),
        ("정답은 C입니다.", "C"),
        ("答えは\uff23です。", "C"),
        ("A) ist falsch. C ist richtig.", None),
        ("Die Antwort ist nicht C.", None),
        ("정답은 C가 아닙니다.", None),
        ("Antwort: A oder C", None),
        ("Réponse : A, B, C", None),
        ("Respuesta: A) Lyon o B) París", None),
        ("Antwort:\nA\nB\nC", None),
        ("Optionen:\nA) Lyon\nB) Paris", None),
        ("Réponse : A mon avis, non.", None),
        ("Es sind 25 °C.", None),
    ],
)
def test_choice(grade, completion, letter):
    assert [gold for gold in "ABC" if grade("choice", completion, gold).reward] == ([letter] if letter else [])


def test_choice_does_not_take_a_cut_off_list_for_its_first_item(grade):
    assert grade("choice", "The options:\nA) Lyon", "A", finished=False).reward == 0
    assert grade("choice", "A", "(a)", finished=False).reward == 1


def test_regex_takes_its_pattern_from_the_option_or_else_the_answer(grade):
    tags = {"regex": {"pattern": r"(?s)^<think>.+</think>"}}
    assert grade(tags, "<think>é\n\ud800</think> 4").reward == 1
    assert grade(tags, "4").reward == 0
    assert grade("regex", "a grey cat", "gr[ae]y").reward == 1
    assert "unterminated subpattern" in grade("regex", "a", "(").error


def test_a_catastrophic_pattern_meets_its_deadline():
    with Grader({"regex": {"pattern": "(a+)+$", "timeout": 1}}) as grader:
        assert asyncio.run(grader.grade("a" * 64 + "b", Task("?"))).error == "regex: timed out after 1 s"
        assert asyncio.run(grader.grade("aaa", Task("?"))).reward == 1


@pytest.mark.parametrize("name", ["math", "exact", "f1", "regex", "choice"])
def test_built_ins_need_answers(grade, name):
    assert grade(name, "", " ") == Grade(None, {name: None}, f"{name}: the row has no answer")
    unanswered = Task("?", where="train.csv, line 2")
    Grader(name).check([unanswered, Task("?", "A")])
    with pytest.raises(TreadleError, match=r"train\.csv, line 2 has no answer"):
        Grader(name).check([unanswered])
    Grader({"regex": {"pattern": "a"}}).check([unanswered])


@pytest.mark.parametrize(("name", "message"), [("regex", "not a valid regular"), ("choice", "not a letter")])
def test_check_names_the_row_whose_answer_is_unusable(name, message):
    with pytest.raises(TreadleError, match=f"line 3.*{message}"):
        Grader(name).check([Task("?", "A"), Task("?", "(12", where="train.csv, line 3")])
