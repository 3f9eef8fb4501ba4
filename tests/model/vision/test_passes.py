"""Images through the sampler, the learner and the loop."""

import asyncio
import io
from contextlib import closing
from dataclasses import replace

import numpy as np
import peft
import pytest
import runs
import tiny
import tiny_vision
from PIL import Image
from tiny_vision import asking, picture

import treadle
from treadle import SamplingParams, TreadleError
from treadle.engine.config import EngineConfig
from treadle.exports.exporting import export
from treadle.queue import artifact, codec
from treadle.rollout.episode import EpisodeRunner
from treadle.types import Task

PARAMS = SamplingParams(n=2, max_tokens=4, seed=0, stop_ids=())


def test_a_prompts_tokens_are_the_processors(seeing_model, seeing_oracle):
    images = picture(0), picture(1, (8, 30))
    expected = seeing_oracle.inputs("<s>u:<image><image>What?<eot>\na:", images)["input_ids"][0].tolist()
    assert seeing_model.chat.encode(asking(*images)) == expected
    assert "Plain text" in seeing_model.chat.render([{"role": "user", "content": "Plain text"}])


@pytest.mark.parametrize("trees", [True, False])
def test_equal_tokens_with_other_images_share_nothing_and_each_is_encoded_once(seeing_folder, seeing_oracle, trees):
    model, encoded = treadle.load_model(seeing_folder), []
    assert model.decoder.arch.trees
    model.decoder.arch = replace(model.decoder.arch, trees=trees)
    model.decoder.model.model.vision_model.register_forward_hook(lambda *_: encoded.append(1))
    albums = [(picture(0),), (picture(1),), (picture(1), picture(2, (8, 30)))]
    prompts = [model.chat.encode(asking(*images)) for images in albums]
    assert prompts[0] == prompts[1]

    async def together(sampler):
        asked = zip(prompts, albums, strict=True)
        return await asyncio.gather(*(sampler.sample(ids, replace(PARAMS, images=images)) for ids, images in asked))

    with closing(treadle.NativeSampler(model, EngineConfig(prefill_tokens=20))) as sampler:
        groups = asyncio.run(together(sampler))
    cases = [(ids, images, each) for ids, images, group in zip(prompts, albums, groups, strict=True) for each in group]
    rows = [tiny.row(ids, sample.tokens, images=images) for ids, images, sample in cases]
    result = treadle.LocalLearner(model).forward_backward(rows, lambda scores: (scores.logprobs.sum(), {}))
    for (ids, images, sample), scored in zip(cases, result.logprobs, strict=True):
        expected = seeing_oracle.logprobs(ids + sample.tokens, images)[len(ids) :]
        np.testing.assert_allclose(sample.logprobs, expected, atol=1e-4)
        np.testing.assert_allclose(scored[len(ids) :], expected, atol=1e-4)
    assert abs(result.logprobs[0] - result.logprobs[2]).max() > 1e-2
    assert len(encoded) == 3


def test_a_sampled_placeholder_is_a_plain_token(seeing_model):
    chat, images = seeing_model.chat, (picture(0), picture(1))
    stray = chat.encode_text("<image>")
    first = chat.encode(asking(images[0]))
    tokens = [*first, *stray, 9, *chat.encode_reply(asking(images[1]), [9]), *stray, 9]
    assert len(first) not in np.concatenate(chat.locate_images(tokens, images))
    with closing(treadle.NativeSampler(seeing_model)) as sampler:
        (sample,) = asyncio.run(sampler.sample(tokens, replace(PARAMS, n=1, images=images)))
    scored = treadle.LocalLearner(seeing_model).forward([tiny.row(tokens, sample.tokens, images=images)])
    np.testing.assert_allclose(scored.logprobs[0][len(tokens) :], sample.logprobs, atol=1e-4)


def test_observations_show_images_across_turns_and_the_queues_keep_them(seeing_model, seeing_oracle, tmp_path):
    (tmp_path / "second.png").write_bytes(picture(1))
    views = iter([Image.open(io.BytesIO(picture(0))), tmp_path / "second.png", picture(2)])

    class Gallery:
        async def reset(self):
            return [{"role": "user", "content": [{"type": "image", "image": next(views)}]}]

        async def step(self, action):
            return treadle.Step(observation=await self.reset())

        async def close(self):
            pass

    with closing(treadle.NativeSampler(seeing_model)) as sampler:
        params = SamplingParams(stop_ids=tuple(range(260)))
        runner = EpisodeRunner(lambda task: Gallery(), sampler, params, max_turns=2)
        (t,) = asyncio.run(runner.play(Task(""), "g", 0, 0))
    assert (t.reason, t.images) == ("turn_limit", (picture(0), picture(1)))  # The third came too late to be seen.
    np.testing.assert_allclose(t.logprobs[t.mask], seeing_oracle.logprobs(t.tokens, t.images)[t.mask], atol=1e-4)
    record = artifact.write_artifact(t, "run", "model")
    assert codec.decode(codec.encode(t)).images == artifact.read_artifact(record, "model", 1, int).images == t.images


def test_images_that_cannot_be_used_are_refused(seeing_model, tiny_model):
    with pytest.raises(TreadleError, match=r"Row 0 .*lack the 20 placeholders of image 0"):
        treadle.LocalLearner(seeing_model).forward([tiny.row([5], [6], images=(picture(),))])
    with closing(treadle.NativeSampler(tiny_model)) as sampler, pytest.raises(TreadleError, match="reads only text"):
        asyncio.run(sampler.sample([5], SamplingParams(images=(picture(),))))
    with pytest.raises(TreadleError, match="1 images, but 2 places"):
        seeing_model.chat.encode(asking(picture(), text="<image>"))


@pytest.fixture
def seeing_config(run_config, seeing_folder, tmp_path):
    for index in range(4):
        (tmp_path / f"{index}.png").write_bytes(picture(index))
    rows = [{"prompt": "What?", "image": f"{index}.png", "answer": "abcd"[index]} for index in range(4)]
    data = tiny.write_lines(tmp_path / "pictures.jsonl", rows)
    return run_config | {"model": seeing_folder, "steps": 2, "data": {"train": data, "eval": {"seen": data}}}


@pytest.mark.parametrize("rank", [4, 0])
def test_a_run_has_no_gap_and_its_export_keeps_the_tower(seeing_config, seeing_oracle, rank, tmp_path):
    run = treadle.train(seeing_config | {"lora": {"rank": rank}})
    assert max(step["gap/mean_abs"] for step in runs.steps(run)) < 1e-4
    merged = tiny_vision.Oracle(export(seeing_config["out"], tmp_path / "merged", merge=True))
    before, after = seeing_oracle.model.state_dict(), merged.model.state_dict()
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed and not any("vision" in name or "connector" in name for name in changed)
    if rank:
        adapted = tiny_vision.Oracle(seeing_config["model"])
        adapted.model = peft.PeftModel.from_pretrained(adapted.model, export(seeing_config["out"], tmp_path / "peft"))
        inputs = adapted.inputs("<image>What?", [picture()])["input_ids"][0], [picture()]
        np.testing.assert_allclose(adapted.logprobs(*inputs), merged.logprobs(*inputs), atol=1e-4)


def test_supervised_training_tells_pictures_apart(seeing_config, tmp_path):
    config = seeing_config | {"steps": 40, "algorithm": {"preset": "sft"}, "rollout": {"prompts": 4}}
    del config["reward"]
    treadle.train(config | {"lora": {"rank": 8, "targets": ["attention", "mlp", "lm_head"]}})
    lines = tiny.read_lines((tmp_path / "run/metrics.jsonl").read_text())
    losses = [line["eval/seen/loss"] for line in lines if "eval/seen/loss" in line]
    assert losses[-1] < np.log(4) / 2 / 2  # Half of the least that a blind model could reach, over two tokens a row.


def test_a_text_model_refuses_a_row_with_an_image_before_training(seeing_config, tiny_folder):
    with pytest.raises(TreadleError, match=rf"pictures.jsonl, line 1: {tiny_folder} reads only text"):
        treadle.train(seeing_config | {"model": tiny_folder})
