import asyncio
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle
from treadle.data import load_tasks
from treadle.data.readers.given import given_rows
from treadle.errors import TreadleError
from treadle.rewards import Grader
from treadle.rewards.config import read_parts
from treadle.types import Grade, Task


async def grade_all(grader, completions):
    return await asyncio.gather(*(grader.grade(text, Task("?")) for text in completions))


def test_a_function_gets_the_keywords_that_it_accepts(grade):
    seen = []
    for function in (
        lambda completion, answer, **row: seen.append((completion, answer, row)),
        lambda prompt, answer, completion, *, city: seen.append((completion, answer, prompt, city)),
        lambda text, gold, **row: seen.append((text, gold, row)),
    ):
        grade(function, "c", "a", prompt="p", columns={"city": "Oslo", "text": "t"})
    assert seen == [
        ("c", "a", {"prompt": "p", "city": "Oslo", "text": "t"}),
        ("c", "a", "p", "Oslo"),
        ("c", "a", {"prompt": "p", "city": "Oslo"}),
    ]


def test_check_names_the_row_that_lacks_a_required_column():
    tasks = [Task("?", columns={"city": "Oslo"}), Task("?", where="train.jsonl, line 2")]
    Grader(lambda completion, answer, prompt, city=None: 1).check(tasks)
    with pytest.raises(TreadleError, match="line 2 has no column 'city'"):
        Grader(lambda completion, answer, city: 1).check(tasks)


@pytest.mark.parametrize("value", [True, 0, -2.5, np.float32(0.5), np.bool_(True), np.int64(3)])
def test_any_kind_of_number_is_a_score(grade, value):
    result = grade(lambda completion, answer: value)
    assert result == Grade(value, {"lambda": value})
    assert type(result.reward) is type(result.parts["lambda"]) is float


def throw(error):
    raise error


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda: None, "returned None"),
        (lambda: float("nan"), "returned nan"),
        (lambda: -np.inf, "returned -inf"),
        (lambda: "1.0", "returned '1.0', which is not a number"),
        (lambda: [1.0], "returned [1.0]"),
        (lambda: 10**400, "OverflowError"),
        (lambda: {}["city"], "KeyError: 'city' (test_functions.py, line "),
        (lambda: next(iter(())), "StopIteration"),
        (lambda: throw(TimeoutError("judge")), "TimeoutError: judge"),
        (lambda: throw(asyncio.CancelledError()), "CancelledError"),
        (lambda: sys.exit(3), "SystemExit: 3"),
    ],
)
def test_a_failure_leaves_the_mix_ungraded_and_never_scores_0(grade, body, cause, is_async):
    async def later(completion, answer):
        return body()

    result = grade({"exact": 1, "judge": {"use": later if is_async else lambda c, a: body()}}, "a", "a")
    assert (result.reward, result.parts) == (None, {"exact": 1, "judge": None})
    assert result.error.startswith("judge: ") and cause in result.error


def test_a_mix_is_the_weighted_sum_of_its_parts(grade):
    mix = {"exact": 2, "length": {"use": lambda completion, answer: len(completion), "weight": -0.25}}
    assert grade(mix, "Oslo", "Oslo") == Grade(1.0, {"exact": 1.0, "length": 4.0})


def test_hung_calls_meet_their_deadline_and_do_not_starve_later_ones():
    release = threading.Event()
    with Grader({"judge": {"use": lambda text, gold: text == "ok" or release.wait(), "timeout": 0.5}}) as grader:
        *hung, last = asyncio.run(grade_all(grader, ["hang"] * 40 + ["ok"]))
    release.set()
    assert {result.error.partition(",")[0] for result in hung} == {"judge: timed out after 0.5 s (test_functions.py"}
    assert last.reward == 1


def test_an_endless_loop_is_stopped(grade):
    stopped = threading.Event()

    def spin(completion, answer):
        try:
            while True:
                pass
        finally:
            stopped.set()

    assert grade({"spin": {"use": spin, "timeout": 0.5}}).error.startswith("spin: timed out after 0.5 s (")
    assert stopped.wait(30)


def test_a_coroutine_that_blocks_meets_its_deadline():
    release = threading.Event()

    async def blocks(completion, answer):
        return release.wait()

    with Grader({"judge": {"use": blocks, "timeout": 0.5}}) as grader:
        assert asyncio.run(grader.grade("", Task("?"))).error.startswith("judge: timed out after 0.5 s (")
        release.set()
        assert asyncio.run(grader.grade("", Task("?"))).reward == 1


def test_many_loops_and_threads_share_a_grader_and_a_coroutine_keeps_one_loop():
    limit = asyncio.Semaphore(2)  # Like an HTTP client, it belongs to the first loop that waits on it.

    async def judge(completion, answer):
        async with limit:
            await asyncio.sleep(0)
            return int(completion)

    with Grader(judge) as grader, ThreadPoolExecutor(2) as threads:
        batches = threads.map(lambda _: asyncio.run(grade_all(grader, map(str, range(200)))), range(4))
        assert [[result.reward for result in batch] for batch in batches] == [list(range(200))] * 4


def test_close_cancels_running_calls_and_refuses_new_ones():
    started = threading.Event()

    def slow(completion, answer):
        started.set()
        while True:
            time.sleep(0.01)

    async def main(grader):
        call = asyncio.create_task(grader.grade("", Task("?")))
        await asyncio.to_thread(started.wait)
        grader.close()
        await asyncio.wait([call], timeout=30)
        assert call.cancelled()
        with pytest.raises(RuntimeError, match="closed"):
            await grader.grade("", Task("?"))

    with Grader(slow) as grader:
        asyncio.run(main(grader))


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda response, prompt: {"got": f"{response} {prompt}", "score": 0}, "c p"),
        (lambda response, question: {"got": f"{response} {question}", "score": 0}, "c p"),
        (lambda prompt, completion: {"got": f"{prompt} {completion}", "score": 0}, "p c"),
        (lambda prompt, response: {"got": f"{prompt} {response}", "score": 0}, "p c"),
        (lambda completion: {"got": completion, "score": 0}, "c"),
        (lambda text: {"got": text, "score": 0}, "c"),
        (lambda text, city: {"got": f"{text} {city}", "score": 0}, "c Oslo"),
        (lambda transcript: {"got": " ".join(m["content"] for m in transcript), "score": 0}, "p c"),
    ],
)
def test_parameters_are_bound_by_their_names(grade, function, wanted):
    assert grade(function, "c", "a", prompt="p", columns={"city": "Oslo"}).notes == {"lambda/got": wanted}


def test_a_dict_gives_parts_and_the_one_that_is_named_as_the_score(grade):
    assert grade(lambda text: {"score": -1, "acc": False}).parts == {"lambda": -1, "lambda/acc": 0}
    assert grade(lambda text: {"overall": 1.0, "format": 1, "accuracy": 1}).reward == 1
    assert grade(lambda text: {"reward": 0.5, "score": 0.5, "length": 9}).reward == 0.5
    assert grade(lambda text: {"form": 1, "score": None}).reward is None
    assert grade(lambda solution_str, ground_truth: {"score": 0.5, "reward": 1}).reward == 0.5


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ({"correct": 0, "length": 212}, "under 'score'"),
        ({"length": 212, "error": "late"}, "under 'score'"),
        ({}, "under 'score'"),
        ({"score": 0.5, "reward": 1}, "both 'score' and 'reward'"),
    ],
)
def test_a_dict_that_does_not_name_one_score_is_never_added_up(grade, result, cause):
    for function in (lambda text: result, lambda completions: [result]):
        graded = grade({"exact": 1, "own": {"use": function}}, "a", "a")
        assert graded.reward is None and cause in graded.error


def test_verls_functions_get_the_ground_truth_as_it_is_stored():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": data_source == "count" and int(solution_str) == ground_truth["target"] + extra_info["bonus"]}

    def in_a_batch(data_sources, solution_strs, ground_truths, extra_infos):
        return [*map(compute_score, data_sources, solution_strs, ground_truths, extra_infos)]

    row = {"prompt": "?", "data_source": "count", "reward_model": {"ground_truth": {"target": 3}}}
    (task,) = load_tasks(given_rows([row | {"extra_info": {"bonus": 1}}]))
    with Grader([compute_score, in_a_batch]) as grader:
        grader.check([task])
        assert [each.reward for each in asyncio.run(grader.grade_group(["4", "3"], task))] == [2, 0]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_slow_function_is_limited_and_tried_again(is_async, monkeypatch):
    monkeypatch.setattr("treadle.rewards.functions.function.FIRST_RETRY_SECONDS", 0.001)
    running, most, failed = set(), [], set()

    def leave(text):
        most.append(len(running)), running.remove(text)
        return 1 if text in failed else failed.add(text) or throw(ConnectionError("busy"))

    def plain(text):
        running.add(text), time.sleep(0.01)
        return leave(text)

    async def later(text):
        running.add(text), await asyncio.sleep(0.01)
        return leave(text)

    with Grader({"slow": {"use": later if is_async else plain, "concurrency": 3, "retries": 1}}) as grader:
        assert {each.reward for each in asyncio.run(grade_all(grader, map(str, range(12))))} == {1}
    assert len(most) == 24 and max(most) <= 3


def bound(parameters, **columns):
    """What a function with these parameters is given, in their order."""
    task = Task("asked", "gold", columns, written={"category": "gold", "query": "gold"})
    with Grader(
        {"f": {"use": eval(f"lambda {parameters}: {{'score': 1, 'got': str([*locals().values()])}}")}}
    ) as grader:
        grader.check([task])
        return eval(asyncio.run(grader.grade("said", task)).notes["f/got"])


@pytest.mark.parametrize(
    "said", ["completion", "response", "pred", "candidate", "model_answer", "y_pred", "predictedText"]
)
def test_the_completion_and_the_gold_answer_are_never_swapped(said):
    for gold in ("answer", "gold", "ground_truth", "reference", "expected_output", "y_true", "solution", "key"):
        assert bound(f"{said}, {gold}") == ["said", "gold"]
        assert bound(f"{gold}, {said}") == ["gold", "said"]


@pytest.mark.parametrize(
    ("parameters", "wanted"),
    [
        ("c, a", ["said", "gold"]),
        ("expected, actual", ["gold", "said"]),
        ("actual, answer", ["said", "gold"]),
        ("*args", [("said", "gold")]),
        ("text, *rest", ["said", ("gold",)]),
        ("gold, pred, /", ["gold", "said"]),
        ("*, reference, candidate", ["gold", "said"]),
        ("question, gold, pred", ["asked", "gold", "said"]),
        ("essay, answer", ["said", "gold"]),
        ("completion, gold=None", ["said", "gold"]),
        ("completion, category", ["said", "gold"]),
        ("completion, query", ["said", "gold"]),
        ("response, strict=False, target=100, model=None", ["said", False, 100, None]),
        ("output, response", ["column", "said"]),
    ],
)
def test_a_name_decides_wherever_it_stands(parameters, wanted):
    assert bound(parameters, output="column") == wanted


@pytest.mark.parametrize(
    "parameters",
    [
        "want, got",
        "actual, predicted",
        "solution, answer",
        "gold, essay",
        "gold_letter, answer",
        "ideal, answer",
        "answer, actual",
        "tests, code",
        "response, prediction",
        "response, test_cases",
        "completion, target_language",
        "predictions, references",
        "args, sample, **kwargs",
        "reward_inputs, format_weight=0.1",
        "queries, prompts, labels",
    ],
)
def test_names_that_leave_a_doubt_are_refused_with_those_that_would_work(parameters):
    with pytest.raises(TreadleError, match=r"completion.*answer"):
        bound(parameters, tests="column", code="column")


@pytest.mark.parametrize("prompt", ["Q?", [{"role": "user", "content": "Q?"}]], ids=["text", "messages"])
def test_what_a_run_adds_to_a_prompt_does_not_change_a_trl_functions_completions(run_config, prompt):
    class Briefed:
        def __init__(self, task):
            self.task = task

        async def reset(self):
            return [{"role": "system", "content": "More."}, *self.task.prompt]

        async def step(self, action):
            return treadle.Step()

    def reward(completions, **columns):
        seen.extend(completions)
        return [0.0] * len(completions)

    seen, data = [], {"train": [{"prompt": prompt}], "system_prompt": "Be brief."}
    treadle.train(run_config | {"data": data, "reward": reward, "steps": 1}, {"environment.use": Briefed})
    assert seen and all(
        isinstance(each, str) if prompt == "Q?" else [m["role"] for m in each] == ["assistant"] for each in seen
    )


def test_an_override_keeps_the_other_rewards_of_a_list(run_config):
    config = treadle.load_config(run_config | {"reward": ["math", "f1"]}, {"reward.f1.weight": 0.5})
    assert [(part.name, part.weight) for part in read_parts(config.reward)] == [("math", 1), ("f1", 0.5)]
