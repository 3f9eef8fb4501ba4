import signal

import pytest
import runs
from datasets import Dataset
from math_verify import parse, verify
from trl import GRPOConfig, GRPOTrainer
from trl.rewards import get_repetition_penalty_reward, think_format_reward

import treadle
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
def test_a_lone_answer_arrives_as_a_batch_of_one(grade, prompt, sent):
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
    with pytest.raises(TreadleError, match="row 0 has no column 'solution'"):
        Grader(lambda completions, solution: [1]).check([Task("?")])


def test_a_part_that_returns_none_is_left_out_and_what_is_logged_is_kept(grade):
    def logs(completions, log_metric, log_extra):
        log_metric("size", 2), log_extra("why", ["because"])
        return [1]

    result = grade([logs, lambda completions: [None], lambda completions: [float("nan")]])
    assert (result.reward, result.error, result.notes) == (1, None, {"logs/why": "because"})
    assert result.parts == {"logs": 1, "lambda_2": None, "lambda_3": None, "logs/size": 2}


@pytest.mark.parametrize("is_async", [False, True])
def test_math_verify_works_with_its_own_time_limit(grade, is_async):
    def accuracy(completions, answer, **_):
        return [float(verify(parse(gold), parse(text))) for text, gold in zip(completions, answer, strict=True)]

    async def later(completions, answer):
        return accuracy(completions, answer)

    assert grade(later if is_async else accuracy, r"\boxed{\frac{1}{2}}", "0.5").reward == 1


def test_a_rewards_own_alarm_interrupts_it(grade):
    def ring(number, frame):
        raise TimeoutError

    def limited(completion):
        signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            while True:
                pass
        except TimeoutError:
            return 0.25

    handler = signal.getsignal(signal.SIGALRM)
    assert grade(limited).reward == 0.25 and signal.getsignal(signal.SIGALRM) is handler


@pytest.mark.parametrize("as_chat", [False, True])
def test_the_same_functions_get_the_same_arguments_and_give_the_same_rewards_under_trl(run_config, tmp_path, as_chat):
    rows = [
        {"prompt": [{"role": "user", "content": f"q{n}"}] if as_chat else f"q{n}", "answer": n, "more": {"tags": ["a"]}}
        for n in range(2)
    ]
    calls = []

    def longest(completions, **others):
        calls.append({"completions": completions, **others})
        sizes = [len(str(each)) for each in completions]
        return [float(size == max(sizes)) for size in sizes]

    def sometimes(completion_ids, **_):
        return [None if ids[0] % 2 else ids[0] / 100 for ids in completion_ids]

    data = Dataset.from_list(rows)
    changes = {"data.train": data, "reward": [longest, sometimes], "steps": 2, "rollout.prompts": 1}
    run = treadle.train(run_config, changes | {"rollout.max_tokens": 60, "rollout.concurrency": 1})
    ours, records = [call for call in calls if len(call["completions"]) > 1], runs.records(run.path)
    assert [(call["trainer_state"].global_step, call["trainer_state"].max_steps) for call in ours] == [(0, 2), (1, 2)]

    settings = GRPOConfig(tmp_path / "trl", num_generations=4, use_cpu=True, bf16=False, report_to=[])
    trainer = GRPOTrainer(run_config["model"], [longest, sometimes], settings, data)
    for step, call in enumerate(ours, 1):
        own = [record for record in records if record["step"] == step]
        ids = [record["tokens"][record["turns"][0]["start"] :] for record in own]
        texts = trainer.processing_class.batch_decode(ids, skip_special_tokens=True)
        completions = [[{"role": "assistant", "content": text}] for text in texts] if as_chat else texts
        inputs = [data[own[0]["row"]]] * 4
        rewards = trainer._calculate_rewards(inputs, [row["prompt"] for row in inputs], completions, ids)
        assert [record["reward"] for record in own] == pytest.approx(rewards.nansum(1).tolist())
        theirs, objects = calls[-1], ("trainer_state", "log_metric", "log_extra")
        assert call.keys() == theirs.keys() and type(call["trainer_state"]) is type(theirs["trainer_state"])
        assert {key: call[key] for key in call if key not in objects} == {
            k: theirs[k] for k in call if k not in objects
        }
