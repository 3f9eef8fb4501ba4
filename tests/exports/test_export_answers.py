"""What is exported answers as the run did: its weights keep the update, and the card's code prompts it alike."""

import json
import re
import shutil
import textwrap
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
import towers
import transformers

import treadle
from treadle.exports.trial import sampled_rows
from treadle.run.folder import RunFolder

SYSTEM, SUFFIX = 'Say "{{ é }}" \\ 🙂\nTEXT', " now"


def narrow_base(folder, family="llama"):
    return tiny.make_model(folder, family, edit=lambda model: model.to(torch.bfloat16), tie_word_embeddings=True)


def card(folder):
    return (folder / "README.md").read_text(encoding="utf-8")


def distance(folder, run):
    """From the run's log-probs to those of the export as transformers loads it, with its type."""
    learner = treadle.LocalLearner(treadle.load_model(RunFolder(run.path).config().model, device="cpu"))
    learner.load(RunFolder(run.path).weights(None))
    loaded, rows = transformers.AutoModelForCausalLM.from_pretrained(folder), sampled_rows(RunFolder(run.path), 1)
    dtype, loaded = loaded.dtype, loaded.float().eval()
    errors = [
        (own - tiny.oracle_logprobs(loaded, row.tokens).detach().numpy())[row.mask]
        for row, own in zip(rows, learner.forward(rows).logprobs, strict=True)
    ]
    return dtype, np.sqrt(np.mean(np.concatenate(errors) ** 2))


@pytest.mark.parametrize(("family", "rank"), [("llama", 4), ("llama", 0), ("gpt2", 4), ("gpt2", 0)])
def test_a_small_update_is_exported_in_float32_unless_another_type_is_asked_for(run_config, tmp_path, family, rank):
    changes = {"model": narrow_base(tmp_path / "base", family), "steps": 1, "lora.rank": rank, "optimizer.lr": 1e-4}
    run = treadle.train(run_config, changes, quiet=True)
    usual = treadle.export(run.path, tmp_path / "usual", merge=True)
    dtype, gap = distance(usual, run)
    assert dtype == torch.float32 and gap < 1e-5
    assert "float32, to keep what was learned" in card(usual) and "that the run trained on" in card(usual)
    assert not [file.name for file in usual.iterdir() if file.name.startswith("tmp")]

    asked = treadle.export(run.path, tmp_path / "asked", merge=True, dtype="bfloat16")
    dtype, gap = distance(asked, run)
    stated = float(re.search(r"trained on by (\S+) ", card(asked))[1])
    assert dtype == torch.bfloat16 and "may not answer as the run did" in card(asked)
    assert stated == pytest.approx(gap, rel=0.06)


def test_the_trial_counts_from_the_runs_own_start_and_needs_no_rollouts(run_config, tmp_path, monkeypatch):
    config = run_config | {"model": narrow_base(tmp_path / "base"), "steps": 2}
    first = treadle.train(config, {"optimizer.lr": 0.03}, quiet=True)
    assert "are bfloat16. Rounding" in card(treadle.export(first.path, tmp_path / "large", merge=True))
    assert "are float16. Rounding" in card(treadle.export(first.path, tmp_path / "adapter", dtype="float16"))
    more = {"out": tmp_path / "more", "lora.init": first.path, "optimizer.lr": 1e-5}
    second = treadle.train(config, more, quiet=True)
    assert "are float32, to keep" in card(treadle.export(second.path, tmp_path / "small", merge=True))

    for file in RunFolder(first.path).queue_files():
        file.unlink()
    assert re.search("are bfloat16.*fixed text", card(treadle.export(first.path, tmp_path / "bare", merge=True)))
    shutil.move(first.path / "checkpoints", tmp_path / "moved")
    assert re.search("are float32.*are gone", card(treadle.export(second.path, tmp_path / "orphan", merge=True)))
    shutil.move(tmp_path / "moved", first.path / "checkpoints")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert re.search("are float32.*lacks room", card(treadle.export(first.path, tmp_path / "full", merge=True)))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["llama", "no template", "qwen3_5", "qwen3_vl"])
def test_the_cards_code_gives_the_runs_answer(kind, run_config, command, tmp_path):
    base = towers.make(tmp_path / "base", kind) if kind in towers.SHAPES else tiny.make_model(tmp_path / "base")
    Path(base, "generation_config.json").write_text(json.dumps({"eos_token_id": tiny.END, "repetition_penalty": 9.0}))
    prompts = {"chat.template": "none"} if kind == "no template" else {"data.system_prompt": SYSTEM}
    changes = {"model": base, "steps": 1, "data.prompt_suffix": SUFFIX, "rollout.stop": ["xy"], "optimizer.lr": 0.05}
    run = treadle.train(run_config, changes | prompts, quiet=True)
    trained, untrained = (
        json.loads(command("sample", run.path, "Hi", "--temperature", 0, "--max-tokens", 8, *step)[1])["tokens"]
        for step in ((), ("--step", 0))
    )
    assert trained != untrained
    for merge in (False, True):
        folder = treadle.export(run.path, tmp_path / f"export-{merge}", merge=merge)
        names = {"FOLDER_OR_ID": str(folder)}
        exec(textwrap.dedent(card(folder).partition("## Use")[2].partition("\n## ")[0]), names)
        tokenizer = names["tokenizer"]
        assert names["answer"]("Hi") == tokenizer.decode(trained, skip_special_tokens=True)
        if kind != "no template":
            question, other = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Other"}
            assert tokenizer.apply_chat_template([question], tokenize=False) == f"<s>s:{SYSTEM}<eot>\nu:Hi<eot>\n"
            assert tokenizer.apply_chat_template([other], tokenize=False) == "<s>s:Other<eot>\n"
