"""Images in data rows."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from PIL import Image
from tiny_vision import picture

from treadle import TreadleError
from treadle.chat.images import data_url, images_in, without_images
from treadle.data import load_tasks
from treadle.recipes import shapes

ONE, TWO = picture(1), picture(2)


def test_every_spelling_gives_the_same_bytes(tmp_path):
    (tmp_path / "one.png").write_bytes(ONE)
    parts = [
        {"type": "image", "image": "one.png"},
        {"type": "image", "path": str(tmp_path / "one.png")},
        {"type": "image_url", "image_url": {"url": data_url(ONE)}},
    ]
    rows = [{"prompt": [{"role": "user", "content": [part]}]} for part in parts]
    rows += [{"prompt": "?", "image": "one.png"}, {"prompt": "?", "images": [data_url(ONE)]}]
    pq.write_table(
        pa.Table.from_pylist([{"prompt": "?", "image": {"bytes": ONE, "path": "x"}}]), tmp_path / "a.parquet"
    )
    tasks = load_tasks(tiny.write_lines(tmp_path / "a.jsonl", rows)) + load_tasks(str(tmp_path / "a.parquet"))
    assert [(images_in(task.prompt), task.columns) for task in tasks] == [((ONE,), {})] * 6


def test_a_columns_images_go_to_their_marks(tmp_path):
    rows = [{"prompt": "<image> or <image>?", "images": [data_url(ONE), data_url(TWO)]}]
    (task,) = load_tasks(tiny.write_lines(tmp_path / "a.jsonl", rows))
    assert images_in(task.prompt) == (ONE, TWO)
    assert [part.get("text") for part in without_images(task.prompt)[0]["content"]] == [None, " or ", None, "?"]


def test_a_column_called_image_may_hold_something_else(tmp_path):
    (task,) = load_tasks(tiny.write_lines(tmp_path / "a.jsonl", [{"prompt": "?", "image": "python:3.11"}]))
    assert (task.prompt, task.columns) == ("?", {"image": "python:3.11"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image": "absent.png"}, "absent.png cannot be read"),
        ({"image": "cut.png"}, "corrupt"),
        ({"image": "huge.png"}, "too large"),
        ({"image": "data:image/png;base64,???"}, "not valid base64"),
        ({"image": "http://127.0.0.1:1/a.png"}, "none is fetched"),
        ({"prompt": "<image><image>", "image": data_url(ONE)}, "marks 2 places"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "missing"),
    ],
)
def test_a_bad_image_names_its_row(changes, message, tmp_path):
    (tmp_path / "cut.png").write_bytes(ONE[:200])
    if message == "too large":
        Image.new("1", (6000, 6000)).save(tmp_path / "huge.png")
    with pytest.raises(TreadleError, match=rf"a\.jsonl, line 2: .*{message}"):
        load_tasks(tiny.write_lines(tmp_path / "a.jsonl", [{"prompt": "?"}, {"prompt": "?"} | changes]))


def test_shapes_draws_what_its_answers_say_and_tests_on_unseen_pairs():
    assert not {row["answer"] for row in shapes.train()} & {row["answer"] for row in shapes.test()}
    for row in shapes.train():
        colours = {colour for _, colour in Image.open(io.BytesIO(row["image"])).getcolors()}
        assert colours == {
            Image.new("RGB", (1, 1), name).getpixel((0, 0)) for name in ("white", row["answer"].split()[0])
        }
