"""What a run says before its first step, and what its export carries over from it."""

import json
from pathlib import Path

import pytest
import templates
import tiny
import torch
import transformers

import treadle
from treadle import TreadleError
from treadle.chat import ChatConfig


@pytest.fixture
def said(run_config, caplog, tmp_path):
    caplog.set_level("INFO", "treadle")

    def train(rows=None, **changes):
        if rows:
            changes["data.train"] = tiny.write_lines(tmp_path / "own.jsonl", rows)
        treadle.train(run_config, {"steps": 1} | changes)
        return caplog.text

    return train


def test_one_prompt_is_shown_as_the_model_sees_it(said):
    assert "\n<s>s:Be brief.<eot>\nu:question 0<eot>\na:\n" in said(**{"data.system_prompt": "Be brief."})


def test_a_prompt_that_an_environment_makes_is_shown_too(said, tmp_path):
    (tmp_path / "own.py").write_text(
        "import treadle\n"
        "class Own:\n"
        "    def __init__(self, task): pass\n"
        "    async def reset(self): return 'Guess.'\n"
        "    async def step(self, action): return treadle.Step()\n"
        "    async def close(self): pass\n"
    )
    assert "\n<s>u:Guess.<eot>\na:\n" in said(**{"environment.use": f"{tmp_path}/own.py:Own"})


def by_tag(completion, answer):
    return float(f"<answer>{answer}</answer>" in completion)


@pytest.mark.parametrize("reward", ["math", {"math": {"strict": True}, "f1": 0.1}, by_tag])
def test_gold_answers_that_earn_full_reward_draw_no_warning(said, reward):
    assert "gold answers" not in said(reward=reward)


def test_gold_answers_that_do_not_are_named(said):
    text = said(reward=lambda completion, answer: completion == int(answer))
    assert "8 of the 8 gold answers" in text and "train.jsonl, line 1: '0' gets 0 from lambda" in text


def test_repeated_rows_are_mentioned_and_can_be_dropped(said, run_config, caplog, tmp_path):
    rows = [{"prompt": f"question {index % 4}", "answer": "1", "index": index} for index in range(400)]
    assert "400 rows hold only 4 different prompts" in said(rows)
    caplog.clear()
    assert "leaving out 396 repeated rows" in said(rows, out=str(tmp_path / "again"), **{"data.drop_repeats": True})


@pytest.mark.parametrize("keep_stop", [False, True])
def test_scores_of_zero_beside_a_hidden_stop_string_draw_a_hint(said, keep_stop):
    letters = list("abcdefghijklmnopqrstuvwxyz")
    text = said(reward={"regex": {"pattern": "[a-z]$"}}, **{"rollout.stop": letters, "rollout.keep_stop": keep_stop})
    assert ("set rollout.keep_stop" in text) != keep_stop


def test_nothing_is_added_to_a_prompt_that_holds_the_markup(said):
    with pytest.raises(TreadleError, match="line 1: the prompt already holds the chat template's markup"):
        said([{"prompt": "<s>u:Hi<eot>\na:"}], **{"data.system_prompt": "Be brief."})


def test_another_models_markup_and_an_option_that_does_nothing_are_mentioned(said):
    foreign = "<|im_start|>user\nHi<|im_end|>"
    with pytest.raises(TreadleError, match="line 1: the prompt begins with chat markup"):
        said([{"prompt": foreign}])
    text = said([{"prompt": [{"role": "user", "content": foreign}]}], **{"chat.options": {"enable_thinking": False}})
    assert "begins with chat markup" in text and "enable_thinking, which the chat template never reads" in text


@pytest.mark.parametrize("merge", [True, False])
def test_an_export_stops_and_answers_in_transformers_as_it_did_in_the_run(run_config, tmp_path, command, caplog, merge):
    base = Path(templates.make_model(tmp_path / "base", templates.source("qwen3"), vocab_size=300))
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": tiny.END, "repetition_penalty": 9.0}))
    rows = tiny.write_lines(tmp_path / "chats.jsonl", [{"prompt": "Hi", "completion": "aaaa"}])
    run = treadle.train(
        {key: run_config[key] for key in ("device", "out")},
        {"model": str(base), "steps": 60, "algorithm.preset": "sft", "data.train": rows, "rollout.prompts": 1}
        | {
            "lora.targets": ["attention", "mlp", "lm_head"],
            "optimizer.lr": 2e-2,
            "chat.options": {"enable_thinking": False},
        },
        quiet=True,
    )
    sampled = json.loads(command("sample", run.path, "Hi", "--temperature", 0)[1])
    assert (sampled["completion"], sampled["finish"]) == ("aaaa", "stop")

    folder = treadle.export(run.path, tmp_path / "export", merge=merge)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)["input_ids"]
    settings = {} if merge else {"generation_config": transformers.GenerationConfig.from_pretrained(folder)}
    written = tiny.oracle(folder).generate(torch.tensor([prompt]), max_new_tokens=20, **settings)
    assert prompt == treadle.Chat(str(base), ChatConfig(options={"enable_thinking": False})).encode("Hi")
    assert written[0, len(prompt) :].tolist() == sampled["tokens"] and tokenizer.eos_token == "<|im_end|>"
    assert ("export with --merge" in caplog.text) != merge
